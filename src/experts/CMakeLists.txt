tandem_library(experts DEPENDS tandem_weights)

if(TANDEM_TESTS AND TANDEM_HAS_CUDA)
  add_subdirectory("${PROJECT_SOURCE_DIR}/tests/machines" "${PROJECT_BINARY_DIR}/tests/machines")
endif()
