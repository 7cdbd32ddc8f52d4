# Linked statically, so that the program runs on a host without it.
find_library(yaml_library NAMES libyaml-cpp.a yaml-cpp REQUIRED)

tandem_library(cli EXCEPT main.cpp DEPENDS tandem_server tandem_tools "${yaml_library}")

add_executable(tandem main.cpp)
target_link_libraries(tandem PRIVATE tandem_cli)

if(TANDEM_TESTS)
  foreach(probe replay_routing draft_scores)
    add_executable(${probe} "${PROJECT_SOURCE_DIR}/tests/models/probe/${probe}.cpp")
    target_compile_options(${probe} PRIVATE -O0)
    target_link_libraries(${probe} PRIVATE tandem_cli)
  endforeach()
endif()
