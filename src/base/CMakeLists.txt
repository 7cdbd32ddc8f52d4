pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
tandem_library(base
  SOURCES cgroup.cpp isolated.cpp log.cpp memory.cpp team.cpp thread_pool.cpp topology.cpp watchdog.cpp workers.cpp
  DEPENDS fmt::fmt Threads::Threads PkgConfig::hwloc)
