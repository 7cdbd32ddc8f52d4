tandem_library(weights
  SOURCES converted.cpp dense_weights.cpp load_jobs.cpp published.cpp source.cpp
  DEPENDS tandem_backend tandem_checkpoint)
