# libcurl is loaded on first use, so only its headers are needed here.
find_path(TANDEM_CURL_INCLUDE_DIR curl/curl.h REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

tandem_library(checkpoint
  DEPENDS tandem_formats nlohmann_json::nlohmann_json OpenSSL::Crypto ${CMAKE_DL_LIBS})
target_include_directories(tandem_checkpoint SYSTEM PRIVATE "${TANDEM_CURL_INCLUDE_DIR}")
