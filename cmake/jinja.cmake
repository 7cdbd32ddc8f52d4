# Builds llama.cpp's Jinja engine (MIT) as the object library jinja_engine, from the pinned source archive.

set(jinja_root "${PROJECT_BINARY_DIR}/jinja")
set(jinja_subfolder "${TANDEM_LLAMA_CPP}/common")
set(jinja_dir "${jinja_root}/${jinja_subfolder}")

function(jinja_patch file old new)
  tandem_patch("${jinja_dir}/jinja/${file}" "${old}" "${new}")
endfunction()

# Each of these would silently change a prompt. tests/text/test_chat_templates.py holds them against Jinja2.
function(jinja_match_jinja2)
  # tojson keeps every digit of a float, and its ".0".
  jinja_patch(value.cpp [[oss << val->as_float();]] [[oss << val->as_string().str();]])
  # A variable set in a loop does not outlive its iteration.
  jinja_patch(runtime.cpp [[scope.set_val("loop", loop_obj);]]
    [[context iteration(scope); context & scope = iteration; scope.set_val("loop", loop_obj);]])
  # None, lists and objects print as in Python.
  jinja_patch(runtime.h [[gather_string_parts_recursive(item, parts);]]
    [[if (!item->is_undefined()) parts->val_str.append(item->as_string());]])
  jinja_patch(value.cpp [[std::string value_to_string_repr(const value & val) {]]
    [[std::string value_to_string_repr(const value & val) {
    if (is_val<value_string>(val)) return tandem::python_repr(val->as_string().str());]])
  # Only ~ turns other values into strings; + fails.
  jinja_patch(runtime.cpp [[(op.value == "~" || op.value == "+")) {]]
    [[(op.value == "~" || (op.value == "+" && left_val->type() == right_val->type()))) {]])
  # strip() and trim work on characters, and know all of Unicode's spaces.
  jinja_patch(string.cpp [[strip_part(parts[i].val, true, false, chars)]]
    [[tandem::python_lstrip(parts[i].val, chars)]])
  jinja_patch(string.cpp [[strip_part(parts[i].val, false, true, chars)]]
    [[tandem::python_rstrip(parts[i].val, chars)]])
endfunction()

function(jinja_speed_up)
  # Every name and attribute copied a table of functions.
  jinja_patch(runtime.cpp [[auto builtins =]] [[const auto & builtins =]])
  # replace() and split() were quadratic in the length of a message.
  jinja_patch(value.cpp [[str.replace(pos, old_str.length(), new_str);]]
    [[string_replace_all(str, old_str, new_str); break;]])
  jinja_patch(value.cpp [[while ((pos = str.find(delim)) !=]]
    [[size_t from = 0; while ((pos = str.find(delim, from)) !=]])
  jinja_patch(value.cpp [[token = str.substr(0, pos);]] [[token = str.substr(from, pos - from);]])
  jinja_patch(value.cpp "str.erase(0, pos + delim.length());\n                --maxsplit;\n            }"
    [[from = pos + delim.length(); --maxsplit; } str.erase(0, from);]])
endfunction()

if("${CMAKE_CURRENT_LIST_FILE}" IS_NEWER_THAN "${jinja_root}/ready")
  tandem_extract_llama_cpp("${jinja_root}" "${jinja_subfolder}/jinja/*" "${jinja_subfolder}/unicode.*")
  # The engine's own JSON wrapper would bring in ggml.
  file(WRITE "${jinja_dir}/json.h" "#include <nlohmann/json.hpp>\nusing common_json = nlohmann::ordered_json;\n")
  jinja_match_jinja2()
  jinja_speed_up()
  file(TOUCH "${jinja_root}/ready")
endif()

set(jinja_sources jinja/lexer.cpp jinja/parser.cpp jinja/runtime.cpp jinja/string.cpp jinja/value.cpp unicode.cpp)
list(TRANSFORM jinja_sources PREPEND "${jinja_dir}/")
add_library(jinja_engine OBJECT ${jinja_sources})
target_include_directories(jinja_engine PRIVATE "${jinja_dir}" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(jinja_engine PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(jinja_engine PRIVATE -w -O1 -include text/python_text.h)
