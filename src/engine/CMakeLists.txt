tandem_library(engine DEPENDS tandem_models)
