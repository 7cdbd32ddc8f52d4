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
  # Any other string recursed for each character. As a loop it stays in one state, whose mask is kept (see below).
  tandem_patch("${converter}" "builder_.UpdateRuleBody(kBasicStringSub, string_sub_body);"
    [[builder_.UpdateRuleBody(kBasicStringSub,
      RegexExpression(R"(([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")", false));]])
  # It skipped keywords such as uniqueItems without a word.
  tandem_patch("${converter}" "bool verbose = false" "bool verbose = true")

  set(matcher "${xgrammar_dir}/cpp/grammar_matcher.cc")
  # Inside a string, one token after another leaves the parser in the same states, and so has the same mask. This
  # holds as long as nothing is rolled back, which Tandem never does.
  tandem_patch("${matcher}" "  DynamicBitset tmp_accepted_bitset_;" [[  DynamicBitset tmp_accepted_bitset_;
  std::vector<ParserState> last_states_;
  std::vector<int32_t> last_mask_;]])
  tandem_patch("${matcher}" [[
  }
  FillBitmaskForStates(bitmask_data_ptr, index, /*skip_expired=*/false, debug_print);]] [[
  }
  std::vector<ParserState> states = GetLatestScanableStates();
  const auto is_near_budget = [&](const ParserState& state) {
    return state.char_budget_deadline >= 0 &&
           state.char_budget_deadline - GetCurrentCharIndex() <= tokenizer_info_.ImplPtr()->GetMaxTokenChars();
  };
  if (IsCompleted() || has_budget_rules_ || std::any_of(states.begin(), states.end(), is_near_budget)) states.clear();
  if (!states.empty() &&
      std::equal(states.begin(), states.end(), last_states_.begin(), last_states_.end(), StateEqualForParsing())) {
    std::copy(last_mask_.begin(), last_mask_.end(), bitmask_data_ptr);
  } else {
    FillBitmaskForStates(bitmask_data_ptr, index, /*skip_expired=*/false, debug_print);
    last_states_ = std::move(states);
    last_mask_.assign(bitmask_data_ptr, bitmask_data_ptr + GetBitmaskSize(tokenizer_info_.GetVocabSize()));
  }]])
  # Every token longer than a string's remaining budget was parsed, twice. Only one that closes the string can pass.
  tandem_patch("${matcher}" [[
  std::sort(tokens_to_check.begin(), tokens_to_check.end());]] [[
  tokens_to_check.erase(std::remove_if(tokens_to_check.begin(), tokens_to_check.end(), [&](int32_t index) {
    return token_char_counts[index] > remaining_chars && vocab[index].second.find('"') == std::string::npos;
  }), tokens_to_check.end());
  std::sort(tokens_to_check.begin(), tokens_to_check.end());]])
  tandem_patch("${matcher}" "byte_rejected_tokens.push_back(index);"
    "if (has_token_edges_) byte_rejected_tokens.push_back(index);")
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
set_source_files_properties("${xgrammar_dir}/cpp/grammar_matcher.cc" "${xgrammar_dir}/cpp/earley_parser.cc"
  PROPERTIES COMPILE_OPTIONS -O3)
