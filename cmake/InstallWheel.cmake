# A wheel's layout: the programs go among its scripts, and the libraries into lockstep/lib.

set(python python${Python3_VERSION_MAJOR}.${Python3_VERSION_MINOR})
set(packages lib/${python}/site-packages lib/${python}/dist-packages lib64/${python}/site-packages)
list(TRANSFORM packages PREPEND $ORIGIN/../)
list(TRANSFORM packages APPEND /lockstep/lib)
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "${packages}")
set_target_properties(lockstep ${libraries} PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS ${programs} DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(TARGETS lockstep ${libraries} DESTINATION lockstep/lib)

# conda's PyTorch shares the environment's Protobuf and Abseil, so beside that we must too.
if(pip_torch)
  add_library(lockstep_additions SHARED tools/libstdcxx_additions.cc)
  install(TARGETS lockstep_additions DESTINATION lockstep/lib)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    \"${Python3_EXECUTABLE}\" \"${PROJECT_SOURCE_DIR}/tools/bundle_libraries.py\"
    \"${SKBUILD_PLATLIB_DIR}/lockstep\" \"${SKBUILD_SCRIPTS_DIR}\" \"${pip_packages}\")")
endif()
