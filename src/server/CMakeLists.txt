find_package(Boost 1.81 REQUIRED CONFIG)

file(GLOB web_files CONFIGURE_DEPENDS web/*.html web/*.css web/*.js web/*.svg)
set(embed_web "${PROJECT_SOURCE_DIR}/cmake/embed_web.cmake")
add_custom_command(OUTPUT web_files.cpp
  COMMAND "${CMAKE_COMMAND}" -DOUTPUT=web_files.cpp "-DFILES=${web_files}" -P "${embed_web}"
  DEPENDS ${web_files} "${embed_web}"
  VERBATIM)

tandem_library(server
  SOURCES "${CMAKE_CURRENT_BINARY_DIR}/web_files.cpp"
  DEPENDS tandem_base tandem_checkpoint tandem_text tandem_engine nlohmann_json::nlohmann_json Boost::headers)
set_source_files_properties(http.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
target_compile_definitions(tandem_server PUBLIC TANDEM_VERSION="${PROJECT_VERSION}")
