include("${PROJECT_SOURCE_DIR}/cmake/jinja.cmake")
include("${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake")

tandem_library(chat SOURCES $<TARGET_OBJECTS:jinja_engine> $<TARGET_OBJECTS:xgrammar> DEPENDS tandem_tokenizer)
target_include_directories(tandem_chat SYSTEM PRIVATE "${jinja_dir}" ${xgrammar_includes})

# The programs through which the Python tests reach this code.
if(TANDEM_TESTS)
  add_executable(text_probe "${PROJECT_SOURCE_DIR}/tests/chat/probe/main.cpp")
  add_executable(grammar_probe "${PROJECT_SOURCE_DIR}/tests/chat/probe/grammar.cpp")
  foreach(probe text_probe grammar_probe)
    target_compile_options(${probe} PRIVATE -O1)
    target_link_libraries(${probe} PRIVATE tandem_chat)
  endforeach()
endif()
