tandem_library(kv_cache DEPENDS tandem_backend)
