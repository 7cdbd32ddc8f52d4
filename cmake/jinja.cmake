# Builds llama.cpp's Jinja engine (MIT) as the object library jinja_engine, from the pinned source archive and
# patches/jinja. tests/chat/test_chat_templates.py holds the result against Jinja2.

tandem_unpack(jinja "${TANDEM_LLAMA_CPP_ARCHIVE}" "${TANDEM_LLAMA_CPP}/common" "jinja/*" "unicode.*")
set(jinja_dir "${PROJECT_BINARY_DIR}/jinja/${TANDEM_LLAMA_CPP}/common")
# The engine's own JSON wrapper would bring in ggml.
file(CONFIGURE OUTPUT "${jinja_dir}/json.h"
  CONTENT "#include <nlohmann/json.hpp>\nusing common_json = nlohmann::ordered_json;\n")

set(jinja_sources jinja/lexer.cpp jinja/parser.cpp jinja/runtime.cpp jinja/string.cpp jinja/value.cpp unicode.cpp)
list(TRANSFORM jinja_sources PREPEND "${jinja_dir}/")
add_library(jinja_engine OBJECT ${jinja_sources})
target_include_directories(jinja_engine PRIVATE "${jinja_dir}" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(jinja_engine PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(jinja_engine PRIVATE -w -O1 "SHELL:-include chat/templates/python_text.h" "SHELL:-include chat/templates/quote_mark.h")
tandem_unite(jinja_engine)
