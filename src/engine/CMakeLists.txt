tandem_library(engine
  SOURCES checkpoint_checks.cpp engine.cpp generator.cpp instance.cpp plan.cpp prefix_cache.cpp prefix_store.cpp
          rank.cpp runner.cpp scheduler.cpp sequence.cpp
  DEPENDS tandem_models)
