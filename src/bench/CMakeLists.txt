tandem_library(bench
  SOURCES bench.cpp checks.cpp report.cpp trace.cpp workload.cpp
  DEPENDS tandem_engine nlohmann_json::nlohmann_json)
