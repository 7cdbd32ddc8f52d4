# Builds xgrammar (Apache-2.0) from the pinned source archive. Its own CMake forces -Werror, LTO and Python bindings.

set(xgrammar_release xgrammar-0.2.8)
set(xgrammar_dir "${PROJECT_BINARY_DIR}/xgrammar/${xgrammar_release}")
if("${CMAKE_CURRENT_LIST_FILE}" IS_NEWER_THAN "${xgrammar_dir}/ready")
  set(patterns cpp 3rdparty/picojson 3rdparty/dlpack/include include)
  list(TRANSFORM patterns PREPEND "${xgrammar_release}/")
  tandem_extract("${TANDEM_DEPS_DIR}/${xgrammar_release}.tar.gz" "${PROJECT_BINARY_DIR}/xgrammar" ${patterns})
  set(converter "${xgrammar_dir}/cpp/json_schema_converter.cc")
  # A string with a length limit let control characters through, which JSON forbids, and had no escapes. It also
  # took a state for each position, and so many seconds to compile. Now it has a budget of characters instead.
  tandem_patch("${converter}" [[{'\r', '\r'}, {'\n', '\n'}}, true);
      int32_t body = Repeat(rule_name + "_characters", character, spec.min_length, spec.max_length);]]
    [[{0, 0x1f}}, true);
      const std::string any = R"(([^"\\\x00-\x1f]|\\["\\nt]))";
      const std::string pattern = any + "{" + std::to_string(spec.min_length) + ",}";
      const int32_t rule = builder_.AddRuleWithHint(rule_name + "_characters", spec.min_length <= 100
          ? RegexExpression(pattern, false) : Repeat(rule_name + "_long", character, spec.min_length, -1));
      builder_.UpdateMaxChars(rule, spec.max_length);
      int32_t body = RuleRef(rule);]])
  # It skipped keywords such as uniqueItems without a word.
  tandem_patch("${converter}" "bool verbose = false" "bool verbose = true")
  file(TOUCH "${xgrammar_dir}/ready")
endif()

file(GLOB xgrammar_sources "${xgrammar_dir}/cpp/*.cc" "${xgrammar_dir}/cpp/converter_ext/*.cc"
  "${xgrammar_dir}/cpp/support/*.cc")
add_library(xgrammar OBJECT ${xgrammar_sources})
set(xgrammar_includes "${xgrammar_dir}/include" "${xgrammar_dir}/3rdparty/dlpack/include")
target_include_directories(xgrammar PRIVATE ${xgrammar_includes} "${xgrammar_dir}/3rdparty/picojson")
# text/grammar.cpp takes its messages.
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w -O1 -std=c++17)
