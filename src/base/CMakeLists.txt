pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
tandem_library(base
  SOURCES log.cpp
  DEPENDS fmt::fmt Threads::Threads PkgConfig::hwloc)
