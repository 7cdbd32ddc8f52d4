tandem_library(formats DEPENDS tandem_base)
target_compile_options(tandem_formats PRIVATE -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)

# ggml's codebooks (MIT), from the pinned source archive.
set(ggml_root "${PROJECT_BINARY_DIR}/ggml")
set(ggml_folder "${TANDEM_LLAMA_CPP}/ggml/src")
if(NOT EXISTS "${ggml_root}/${ggml_folder}/ggml-common.h")
  tandem_extract_llama_cpp("${ggml_root}" "${ggml_folder}/ggml-common.h")
endif()
target_include_directories(tandem_formats SYSTEM PUBLIC "${ggml_root}/${ggml_folder}")
