# A wheel has the layout of `cmake --install`, below the environment's prefix.

set(root .)
if(SKBUILD)
  set(root "${SKBUILD_DATA_DIR}")
  # A wheel may go to a machine without these two, whose licences allow it to carry them.
  set_target_properties(tandem PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/tandem")
  install(CODE "set(destination [[${root}/lib/tandem]])")
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "$<TARGET_FILE:tandem>" RESOLVED_DEPENDENCIES_VAR libraries
      PRE_INCLUDE_REGEXES "^lib(fmt|hwloc)[.]" PRE_EXCLUDE_REGEXES ".")
    file(MAKE_DIRECTORY "${destination}")
    foreach(library IN LISTS libraries)
      cmake_path(GET library FILENAME name)
      file(COPY_FILE "${library}" "${destination}/${name}")
    endforeach()
  ]])
  foreach(package libfmt-dev libhwloc-dev libpcre2-dev libutf8proc-dev libxxhash-dev libyaml-cpp-dev nlohmann-json3-dev
      libboost1.81-dev libboost-dev)
    file(REAL_PATH "/usr/share/doc/${package}/copyright" licence)
    install(FILES "${licence}" DESTINATION "${root}/share/doc/tandem/licences" RENAME "${package}" OPTIONAL)
  endforeach()
endif()

install(TARGETS tandem RUNTIME DESTINATION "${root}/bin")
install(FILES LICENSE NOTICE README.md DESTINATION "${root}/share/doc/tandem")
install(DIRECTORY docs DESTINATION "${root}/share/doc/tandem")
