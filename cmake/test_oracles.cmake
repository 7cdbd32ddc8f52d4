# What the tests take from llama.cpp: its GGUF converter with the gguf package, and ggml's decoders as a library.

set(oracle_root "${PROJECT_BINARY_DIR}/oracles")
set(oracle_dir "${oracle_root}/${TANDEM_LLAMA_CPP}")
if(NOT EXISTS "${oracle_dir}/conversion")
  set(patterns conversion gguf-py/gguf models/templates ggml/include ggml/src/ggml-quants.*
    ggml/src/ggml-common.h ggml/src/ggml-impl.h ggml/src/ggml-cpu/ggml-cpu-impl.h)
  list(TRANSFORM patterns PREPEND "${TANDEM_LLAMA_CPP}/")
  tandem_extract_llama_cpp("${oracle_root}" ${patterns})
endif()

enable_language(C)
add_library(ggml_decoders STATIC "${oracle_dir}/ggml/src/ggml-quants.c")
target_include_directories(ggml_decoders SYSTEM PUBLIC "${oracle_dir}/ggml/include" "${oracle_dir}/ggml/src")
# The linker drops its quantisers, which would need the rest of ggml.
set_target_properties(ggml_decoders PROPERTIES COMPILE_OPTIONS "-O0;-ffunction-sections;-fdata-sections;-w")
target_link_options(ggml_decoders INTERFACE -Wl,--gc-sections)
target_link_libraries(backend_test PRIVATE ggml_decoders)
