cmake_minimum_required(VERSION 3.25)
project(tandem VERSION 0.2.0 LANGUAGES CXX)

option(TANDEM_TESTS "Build the C++ tests" OFF)
option(TANDEM_UNITY "Compile each folder as one unit: faster from clean, slower after an edit" ON)
option(TANDEM_FUZZ "Link the fuzz targets, with clang's libFuzzer" OFF)
set(TANDEM_DEPS_DIR "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH "Where scripts/setup.sh put the pinned archives")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
# Given as a flag: CMake 3.25.1 would pass CMAKE_CXX_STANDARD on to CUDA, where it does not know C++20.
add_compile_options(-std=c++20 "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# In a unity build, GCC takes the included sources for headers.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

if(SKBUILD)
  include(cmake/wheel_sources.cmake)
endif()
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
include(cmake/targets.cmake)
include(cmake/cuda.cmake)
include(cmake/llama_cpp.cmake)

# Each folder depends only on those before it, which tests/test_layout.py checks.
foreach(folder base net formats checkpoint hub backend weights experts kv_cache layers models tokenizer chat engine
    server tools cli)
  add_subdirectory(src/${folder})
endforeach()
include(cmake/install.cmake)
if(TANDEM_TESTS)
  include(cmake/test_oracles.cmake)
endif()
if(TANDEM_TESTS OR TANDEM_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
