pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
tandem_library(base
  SOURCES log.cpp memory.cpp thread_pool.cpp topology.cpp
  DEPENDS fmt::fmt Threads::Threads PkgConfig::hwloc)
