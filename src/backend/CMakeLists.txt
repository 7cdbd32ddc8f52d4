set(sources
  cpu/attention.cpp cpu/ceilings.cpp cpu/collectives.cpp cpu/cpu_backend.cpp cpu/experts.cpp cpu/kernels.cpp
  cpu/products.cpp cpu/sampling.cpp cpu/reference.cpp cpu/avx2.cpp cpu/avx512.cpp cpu/amx.cpp)
set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
set_source_files_properties(cpu/avx512.cpp PROPERTIES
  COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vl;-mavx512vnni;-mfma;-mf16c")

set_source_files_properties(cpu/amx.cpp PROPERTIES
  COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vbmi;-mavx512bf16;-mamx-tile;-mamx-bf16")

if(TANDEM_HAS_CUDA)
  tandem_library(backend
    SOURCES ${sources}
      cuda/check.cpp cuda/cuda_backend.cpp cuda/flag_link.cpp cuda/gpus.cpp cuda/nccl.cpp cuda/pcie_uplink.cpp
      cuda/staged_collectives.cpp
      cuda/attention.cu cuda/ceilings.cu cuda/elementwise.cu cuda/experts.cu cuda/fetch.cu cuda/hand_off.cu
      cuda/heads.cu cuda/products.cu cuda/sampling.cu cuda/selection.cu cuda/staged_sum.cu cuda/streams.cu
    DEPENDS tandem_formats CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  tandem_library(backend SOURCES ${sources} no_cuda.cpp DEPENDS tandem_formats)
endif()
