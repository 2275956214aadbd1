add_executable(control-load control_load.cc)
target_link_libraries(control-load PRIVATE lockstep_common)
set_target_properties(control-load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
