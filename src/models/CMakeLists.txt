tandem_library(models
  SOURCES blocks.cpp config_checks.cpp decoder.cpp deepseek_v3.cpp deepseek_v4.cpp glm4_moe.cpp grouped_query.cpp
          leftovers.cpp minimax_m2.cpp quantization.cpp registry.cpp
  DEPENDS tandem_layers)
