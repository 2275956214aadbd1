# A wheel's layout: the programs go among its scripts, and the libraries into lockstep/lib. Only at
# run time is it known where PyTorch is, so the built-in trainer lies behind a script that finds it.

set(python python${Python3_VERSION_MAJOR}.${Python3_VERSION_MINOR})
# These lead from the scripts to the packages. The last is the layout of `pip install --target`.
set(packages
    lib/${python}/site-packages lib/${python}/dist-packages lib64/${python}/site-packages .)
list(TRANSFORM packages PREPEND $ORIGIN/../)
list(TRANSFORM packages APPEND /lockstep/lib)
list(REMOVE_ITEM programs lockstep-trainer)
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "${packages}")
set_target_properties(lockstep lockstep-trainer ${libraries} PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS ${programs} DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(TARGETS lockstep lockstep-trainer ${libraries} DESTINATION lockstep/lib)
install(FILES tools/wheel/_lockstep_trainer.py DESTINATION ${SKBUILD_SCRIPTS_DIR})

# conda's PyTorch shares the environment's Protobuf and Abseil, so Lockstep bundles its own
# copies only for pip's PyTorch.
if(pip_torch)
  add_library(lockstep_additions SHARED tools/wheel/libstdcxx_additions.cc)
  install(TARGETS lockstep_additions DESTINATION lockstep/lib)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    \"${Python3_EXECUTABLE}\" \"${PROJECT_SOURCE_DIR}/tools/wheel/bundle_libraries.py\"
    \"${SKBUILD_PLATLIB_DIR}/lockstep\" \"${SKBUILD_SCRIPTS_DIR}\" \"${pip_torch}\")")
endif()
