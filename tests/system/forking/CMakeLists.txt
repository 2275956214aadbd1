# The fork servers; see README.md. This build folder takes the place of bin/ in the system tests.
include(CheckLinkerFlag)
set(here ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${here})

add_library(fork_server SHARED server.cc)
target_link_libraries(fork_server PRIVATE ${CMAKE_DL_LIBS})

add_executable(fork-client client.cc)
add_dependencies(fork-client fork_server)
target_compile_definitions(fork-client PRIVATE SERVER_LIBRARY="$<TARGET_FILE:fork_server>"
  PYTHON_SERVER="${CMAKE_CURRENT_SOURCE_DIR}/python_server.py")
check_linker_flag(CXX -static can_link_statically)
if(can_link_statically AND NOT LOCKSTEP_SANITIZE)
  target_link_options(fork-client PRIVATE -static)
endif()

function(lockstep_fork_under_name name program)
  file(CREATE_LINK fork-client ${here}/${name} SYMBOLIC)
  file(CREATE_LINK ${program} ${here}/${name}.real SYMBOLIC)
endfunction()
lockstep_fork_under_name(lockstep-trainer ${PROJECT_BINARY_DIR}/bin/lockstep-trainer)
lockstep_fork_under_name(probe-trainer ${PROJECT_BINARY_DIR}/tests/probe-trainer)
lockstep_fork_under_name(python ${Python3_EXECUTABLE})

# Lockstep's programs look for each other beside their own file, so links to them would not do.
set(launchers lockstep_cli lockstep-coordinator lockstep-worker)
list(TRANSFORM launchers REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE files)
add_custom_command(OUTPUT copied.stamp DEPENDS ${launchers}
                   COMMAND ${CMAKE_COMMAND} -E copy ${files} ${here}
                   COMMAND ${CMAKE_COMMAND} -E touch copied.stamp)
add_custom_target(forking_programs ALL DEPENDS copied.stamp)
add_dependencies(forking_programs fork-client)
# The copies must never be older than the programs.
add_dependencies(programs forking_programs)
