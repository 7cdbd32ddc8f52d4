pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
tandem_library(base DEPENDS fmt::fmt Threads::Threads PkgConfig::hwloc)
