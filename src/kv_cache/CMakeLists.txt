find_package(OpenSSL REQUIRED COMPONENTS Crypto)
# xxHash is compiled in from its header.
find_path(TANDEM_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

tandem_library(kv_cache DEPENDS tandem_backend OpenSSL::Crypto)
target_include_directories(tandem_kv_cache SYSTEM PRIVATE "${TANDEM_XXHASH_INCLUDE_DIR}")
