tandem_library(verify DEPENDS tandem_engine nlohmann_json::nlohmann_json)
