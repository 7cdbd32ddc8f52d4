tandem_library(models
  SOURCES config_checks.cpp deepseek_v4.cpp grouped_query.cpp registry.cpp
  DEPENDS tandem_layers)
