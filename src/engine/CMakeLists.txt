tandem_library(engine
  SOURCES checkpoint_checks.cpp engine.cpp generator.cpp instance.cpp plan.cpp runner.cpp scheduler.cpp
  DEPENDS tandem_models)
