include(CMakePackageConfigHelpers)

# The component `control` needs no PyTorch.
install(TARGETS lockstep_cli lockstep-coordinator COMPONENT control)
install(TARGETS ${libraries} DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT control)
install(TARGETS lockstep-worker lockstep-trainer)
install(TARGETS lockstep EXPORT LockstepTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY worker/include/lockstep TYPE INCLUDE)
install(DIRECTORY proto/lockstep DESTINATION ${CMAKE_INSTALL_DATADIR}/lockstep/proto)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep)
install(EXPORT LockstepTargets NAMESPACE Lockstep:: DESTINATION ${config_dir})
configure_package_config_file(cmake/LockstepConfig.cmake.in LockstepConfig.cmake
                              INSTALL_DESTINATION ${config_dir})
write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/LockstepConfig.cmake
              ${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake DESTINATION ${config_dir})
