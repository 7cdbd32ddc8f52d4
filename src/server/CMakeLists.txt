find_package(Boost 1.81 REQUIRED CONFIG)
tandem_library(server
  SOURCES api.cpp completion.cpp field.cpp generation.cpp http.cpp json.cpp metrics.cpp native.cpp open_requests.cpp
          openai.cpp openai_chat.cpp openai_completions.cpp operations.cpp protocol.cpp reply.cpp served_model.cpp
  DEPENDS tandem_base tandem_checkpoint tandem_text tandem_engine nlohmann_json::nlohmann_json Boost::headers)
set_source_files_properties(http.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
target_compile_definitions(tandem_server PUBLIC TANDEM_VERSION="${PROJECT_VERSION}")
