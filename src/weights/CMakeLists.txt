tandem_library(weights
  SOURCES dense_weights.cpp load_jobs.cpp source.cpp
  DEPENDS tandem_backend tandem_checkpoint)
