tandem_library(models DEPENDS tandem_layers)
