tandem_library(layers
  SOURCES compressed_attention.cpp expert_sources.cpp feed_forward.cpp grouped_attention.cpp hyper_connection.cpp
          latent_attention.cpp rope.cpp shares.cpp state.cpp vocabulary.cpp workspace.cpp
  DEPENDS tandem_experts)
