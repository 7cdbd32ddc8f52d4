# libcurl is loaded on first use, so only its headers are needed here.
find_path(TANDEM_CURL_INCLUDE_DIR curl/curl.h REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

tandem_library(checkpoint
  SOURCES config.cpp download.cpp dummy.cpp file.cpp gguf.cpp gguf_config.cpp gguf_format.cpp gguf_names.cpp http.cpp
          hub.cpp hub_cache.cpp hub_client.cpp hub_headers.cpp json.cpp model_files.cpp safetensors.cpp
          safetensors_format.cpp stored_tensors.cpp unmerged.cpp
  DEPENDS tandem_formats nlohmann_json::nlohmann_json OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(tandem_checkpoint SYSTEM PRIVATE "${TANDEM_CURL_INCLUDE_DIR}")
