# Stand-ins for the faults of other people's machines. None is part of the product.

# The linker sends a program's calls of these functions through cuda_faults.cpp.
add_library(cuda_faults OBJECT cuda_faults.cpp)
target_link_libraries(cuda_faults PUBLIC CUDA::cudart_static)
foreach(function cudaHostAlloc cudaFreeHost cudaHostRegister cudaHostUnregister cudaHostGetDevicePointer
    cudaDriverGetVersion cudaGetDeviceCount cudaSetDevice cudaDeviceGetPCIBusId cudaGetDeviceProperties
    cudaGetDeviceProperties_v2)
  target_link_options(cuda_faults INTERFACE "LINKER:--wrap=${function}")
endforeach()
target_link_libraries(experts_test PRIVATE cuda_faults)

add_executable(tandem_with_faults "${PROJECT_SOURCE_DIR}/src/cli/main.cpp")
target_link_libraries(tandem_with_faults PRIVATE cuda_faults tandem_cli)

add_library(mock_nccl MODULE mock_nccl.cpp)
target_link_libraries(mock_nccl PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(mock_nccl PROPERTIES
  OUTPUT_NAME nccl SUFFIX .so.2 LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/mock_nccl")
