tandem_library(chat DEPENDS tandem_checkpoint nlohmann_json::nlohmann_json)
