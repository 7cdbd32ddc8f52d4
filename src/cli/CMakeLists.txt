# Linked statically, so that the program runs on a host without it.
find_library(yaml_library NAMES libyaml-cpp.a yaml-cpp REQUIRED)

tandem_library(cli
  SOURCES clients.cpp config_file.cpp flag_parser.cpp serve.cpp settings.cpp shutdown.cpp startup.cpp suggestion.cpp
          tool_flags.cpp tools.cpp
  DEPENDS tandem_advice tandem_bench tandem_chat tandem_eval tandem_server tandem_verify "${yaml_library}")

add_executable(tandem main.cpp)
target_link_libraries(tandem PRIVATE tandem_cli)
