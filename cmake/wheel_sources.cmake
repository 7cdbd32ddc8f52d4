# Does for pip what scripts/setup.sh does for a checkout, but installs nothing on the system.

execute_process(COMMAND "${PROJECT_SOURCE_DIR}/scripts/setup.sh" --check RESULT_VARIABLE status ERROR_VARIABLE missing)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${missing}")
endif()

if(NOT EXISTS "${TANDEM_DEPS_DIR}/sources.done")
  set(TANDEM_DEPS_DIR "${PROJECT_BINARY_DIR}/deps")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip --disable-pip-version-check download --no-deps --require-hashes
      --requirement "${PROJECT_SOURCE_DIR}/requirements/sources.txt" --dest "${TANDEM_DEPS_DIR}"
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "pip could not fetch requirements/sources.txt. Check the network and pip's index.")
  endif()
endif()
