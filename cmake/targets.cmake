if(TANDEM_TESTS)
  find_package(GTest REQUIRED)
  enable_testing()
endif()

# tandem_unite(TARGET) compiles the target's C++ files of each folder as one unit, as most of a file's time goes to the
# headers that it shares with its neighbours. A file with flags of its own stays apart. The files of a folder must
# therefore not give two private things one name.
function(tandem_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TANDEM_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.(cpp|cc)$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
  endforeach()
endfunction()

# tandem_library(NAME [EXCEPT PREFIX] [SOURCES ...] [DEPENDS ...]) makes the library tandem_NAME from SOURCES and every
# source file below the current folder whose path does not start with PREFIX. It also makes the test program NAME_test
# from the C++ files in tests/NAME.
function(tandem_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCEPT "SOURCES;DEPENDS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp *.cu)
  if(arg_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "^${arg_EXCEPT}")
  endif()
  add_library(tandem_${name} STATIC ${sources} ${arg_SOURCES})
  target_include_directories(tandem_${name} PUBLIC "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(tandem_${name} PUBLIC ${arg_DEPENDS})
  tandem_unite(tandem_${name})

  file(GLOB tests CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/tests/${name}/*.cpp")
  if(TANDEM_TESTS AND tests)
    add_executable(${name}_test ${tests})
    target_include_directories(${name}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests")
    target_compile_definitions(${name}_test PRIVATE TANDEM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
    target_compile_options(${name}_test PRIVATE -O1)
    target_link_libraries(${name}_test PRIVATE tandem_${name} GTest::gtest_main)
    tandem_unite(${name}_test)
    add_test(NAME ${name} COMMAND ${name}_test)
  endif()
endfunction()

# tandem_extract(ARCHIVE DESTINATION PATTERNS...) unpacks part of a pinned source archive afresh.
function(tandem_extract archive destination)
  if(NOT EXISTS "${archive}")
    message(FATAL_ERROR "${archive} is missing. Run scripts/setup.sh to fetch it.")
  endif()
  file(REMOVE_RECURSE "${destination}")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${destination}" TOUCH PATTERNS ${ARGN})
endfunction()

# tandem_unpack(NAME ARCHIVE FOLDER PATTERNS...) unpacks the PATTERNS below the archive's FOLDER into the build
# folder's NAME/FOLDER, and there applies patches/NAME/*.patch in the order of their names. It does so again whenever
# a patch or an argument changes.
function(tandem_unpack name archive folder)
  file(GLOB patches CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/patches/${name}/*.patch")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches})
  set(recipe "${ARGV}")
  foreach(patch IN LISTS patches)
    file(READ "${patch}" text)
    string(APPEND recipe "${text}")
  endforeach()
  string(SHA256 recipe "${recipe}")
  set(destination "${PROJECT_BINARY_DIR}/${name}")
  if(EXISTS "${destination}/${recipe}.ready")
    return()
  endif()

  find_program(TANDEM_PATCH patch REQUIRED)
  list(TRANSFORM ARGN PREPEND "${folder}/" OUTPUT_VARIABLE patterns)
  tandem_extract("${archive}" "${destination}" ${patterns})
  foreach(patch IN LISTS patches)
    execute_process(COMMAND "${TANDEM_PATCH}" --strip=1 --fuzz=0 --force --no-backup-if-mismatch --input "${patch}"
      WORKING_DIRECTORY "${destination}/${folder}" RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "${patch} does not apply to ${archive}:\n${log}")
    endif()
  endforeach()
  file(TOUCH "${destination}/${recipe}.ready")
endfunction()
