tandem_library(eval SOURCES gsm8k.cpp DEPENDS tandem_checkpoint nlohmann_json::nlohmann_json)
