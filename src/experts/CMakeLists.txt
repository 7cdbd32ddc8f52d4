tandem_library(experts DEPENDS tandem_weights)
