tandem_library(cli
  SOURCES eval.cpp flag_parser.cpp serve.cpp settings.cpp shutdown.cpp startup.cpp
  DEPENDS tandem_bench tandem_eval tandem_server)

add_executable(tandem main.cpp)
target_link_libraries(tandem PRIVATE tandem_cli)
