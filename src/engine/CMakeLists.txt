tandem_library(engine
  SOURCES activity_meter.cpp checkpoint_checks.cpp declared_model.cpp engine.cpp floor.cpp generator.cpp hardware.cpp
          instance.cpp plan.cpp prefix_cache.cpp prefix_store.cpp rank.cpp rates.cpp runner.cpp scheduler.cpp
          sequence.cpp
  DEPENDS tandem_models)
