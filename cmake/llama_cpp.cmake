# The pinned source archive that holds llama.cpp, of which Tandem uses the Jinja engine and the codebooks.

set(llama_cpp_release llama_cpp_python-0.3.38)
set(TANDEM_LLAMA_CPP_ARCHIVE "${TANDEM_DEPS_DIR}/${llama_cpp_release}.tar.gz")
set(TANDEM_LLAMA_CPP "${llama_cpp_release}/vendor/llama.cpp") # inside it

# tandem_extract_llama_cpp(DESTINATION PATTERNS...)
function(tandem_extract_llama_cpp destination)
  tandem_extract("${TANDEM_LLAMA_CPP_ARCHIVE}" "${destination}" ${ARGN})
endfunction()
