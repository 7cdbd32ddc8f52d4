tandem_library(cli
  SOURCES flag_parser.cpp serve.cpp settings.cpp shutdown.cpp startup.cpp
  DEPENDS tandem_bench tandem_server)

add_executable(tandem main.cpp)
target_compile_definitions(tandem PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
target_link_libraries(tandem PRIVATE tandem_cli)
