tandem_library(experts
  SOURCES cache.cpp cache_policy.cpp dispatch.cpp store.cpp streamer.cpp tail_split.cpp tail_tuner.cpp
  DEPENDS tandem_weights)
