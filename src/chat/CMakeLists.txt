tandem_library(chat SOURCES client.cpp terminal.cpp DEPENDS tandem_checkpoint nlohmann_json::nlohmann_json)
