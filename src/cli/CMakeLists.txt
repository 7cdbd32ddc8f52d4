# Linked statically, so that the program runs on a host without it.
find_library(yaml_library NAMES libyaml-cpp.a yaml-cpp REQUIRED)

tandem_library(cli EXCEPT main.cpp DEPENDS tandem_server tandem_tools "${yaml_library}")

add_executable(tandem main.cpp)
target_link_libraries(tandem PRIVATE tandem_cli)

if(TANDEM_TESTS)
  add_executable(replay_routing "${PROJECT_SOURCE_DIR}/tests/models/probe/replay_routing.cpp")
  target_compile_options(replay_routing PRIVATE -O0)
  target_link_libraries(replay_routing PRIVATE tandem_cli)
endif()
