set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
set_source_files_properties(cpu/avx512.cpp PROPERTIES
  COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vl;-mavx512vnni;-mfma;-mf16c")
set_source_files_properties(cpu/avx512_bf16.cpp PROPERTIES
  COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vbmi;-mavx512bf16")
set_source_files_properties(cpu/amx_gemm.cpp cpu/amx_attention.cpp PROPERTIES
  COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vbmi;-mavx512bf16;-mamx-tile;-mamx-bf16")

if(TANDEM_HAS_CUDA)
  tandem_library(backend EXCEPT no_cuda.cpp DEPENDS tandem_formats CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  tandem_library(backend EXCEPT cuda/ DEPENDS tandem_formats)
endif()
