pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
tandem_library(base DEPENDS fmt::fmt nlohmann_json::nlohmann_json Threads::Threads PkgConfig::hwloc)
