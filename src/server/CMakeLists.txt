file(GLOB web_files CONFIGURE_DEPENDS web/page/*)
set(embed_web "${PROJECT_SOURCE_DIR}/cmake/embed_web.cmake")
add_custom_command(OUTPUT web_files.cpp
  COMMAND "${CMAKE_COMMAND}" -DOUTPUT=web_files.cpp "-DFILES=${web_files}" -P "${embed_web}"
  DEPENDS ${web_files} "${embed_web}"
  VERBATIM)

tandem_library(server SOURCES "${CMAKE_CURRENT_BINARY_DIR}/web_files.cpp" DEPENDS tandem_chat tandem_engine tandem_net)
target_compile_definitions(tandem_server PUBLIC TANDEM_VERSION="${PROJECT_VERSION}")
