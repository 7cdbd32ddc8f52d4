tandem_library(experts DEPENDS tandem_weights)

if(TANDEM_TESTS)
  add_library(disk_faults MODULE "${PROJECT_SOURCE_DIR}/tests/experts/probe/disk_faults.cpp")
  set_target_properties(disk_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endif()

if(TANDEM_TESTS AND TANDEM_HAS_CUDA)
  add_subdirectory("${PROJECT_SOURCE_DIR}/tests/machines" "${PROJECT_BINARY_DIR}/tests/machines")
endif()
