# Builds xgrammar (Apache-2.0) from the pinned source archive. Its own CMake forces -Werror, LTO and Python bindings.

set(xgrammar_release xgrammar-0.2.8)
set(xgrammar_dir "${PROJECT_BINARY_DIR}/xgrammar/${xgrammar_release}")
tandem_unpack(xgrammar "${TANDEM_DEPS_DIR}/${xgrammar_release}.tar.gz" ${xgrammar_release}
  cpp 3rdparty/picojson 3rdparty/dlpack/include include)

file(GLOB xgrammar_sources "${xgrammar_dir}/cpp/*.cc" "${xgrammar_dir}/cpp/converter_ext/*.cc"
  "${xgrammar_dir}/cpp/support/*.cc")
add_library(xgrammar OBJECT ${xgrammar_sources})
set(xgrammar_includes "${xgrammar_dir}/include" "${xgrammar_dir}/3rdparty/dlpack/include")
target_include_directories(xgrammar PRIVATE ${xgrammar_includes} "${xgrammar_dir}/3rdparty/picojson")
# chat/grammar/xgrammar_matcher.cpp takes its messages.
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w -O1 -std=c++17)
set_source_files_properties("${xgrammar_dir}/cpp/grammar_matcher.cc" "${xgrammar_dir}/cpp/earley_parser.cc"
  PROPERTIES COMPILE_OPTIONS -O3)
tandem_unite(xgrammar)
