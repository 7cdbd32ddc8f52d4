tandem_library(advice DEPENDS tandem_engine nlohmann_json::nlohmann_json)
