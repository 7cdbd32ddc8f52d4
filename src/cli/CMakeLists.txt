# Linked statically, so that the program runs on a host without it.
find_library(yaml_library NAMES libyaml-cpp.a yaml-cpp REQUIRED)

tandem_library(cli EXCEPT main.cpp DEPENDS tandem_server tandem_tools "${yaml_library}")

add_executable(tandem main.cpp)
target_link_libraries(tandem PRIVATE tandem_cli)
