tandem_library(tools DEPENDS tandem_engine tandem_hub)
