tandem_library(eval DEPENDS tandem_checkpoint nlohmann_json::nlohmann_json)
