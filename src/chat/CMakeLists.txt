include("${PROJECT_SOURCE_DIR}/cmake/jinja.cmake")
include("${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake")
# Linked statically, so that the program runs on a host without them.
find_library(pcre2_library NAMES libpcre2-8.a pcre2-8 REQUIRED)
find_library(utf8proc_library NAMES libutf8proc.a utf8proc REQUIRED)

tandem_library(text
  SOURCES $<TARGET_OBJECTS:jinja_engine> $<TARGET_OBJECTS:xgrammar>
  DEPENDS tandem_base tandem_checkpoint nlohmann_json::nlohmann_json "${pcre2_library}" "${utf8proc_library}")
target_include_directories(tandem_text SYSTEM PRIVATE "${jinja_dir}" ${xgrammar_includes})

if(TANDEM_TESTS)
  add_executable(text_probe "${PROJECT_SOURCE_DIR}/tests/chat/probe/main.cpp")
  target_compile_options(text_probe PRIVATE -O1)
  target_link_libraries(text_probe PRIVATE tandem_text)
endif()
