tandem_library(experts SOURCES dispatch.cpp store.cpp DEPENDS tandem_weights)
