tandem_library(bench DEPENDS tandem_engine nlohmann_json::nlohmann_json)
