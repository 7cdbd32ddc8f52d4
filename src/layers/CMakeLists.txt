tandem_library(layers
  SOURCES compressed_attention.cpp feed_forward.cpp grouped_attention.cpp hyper_connection.cpp rope.cpp state.cpp
    workspace.cpp
  DEPENDS tandem_experts)
