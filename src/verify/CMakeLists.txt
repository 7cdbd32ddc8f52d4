tandem_library(verify
  SOURCES planted_fault.cpp reference_run.cpp tuned_run.cpp verify.cpp
  DEPENDS tandem_engine nlohmann_json::nlohmann_json)
