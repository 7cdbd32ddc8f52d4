tandem_library(layers DEPENDS tandem_experts)
