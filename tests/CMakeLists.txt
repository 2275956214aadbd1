find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Test programs stay out of bin/, and are not worth optimising.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_compile_options(-O0)

# Always defined, so that the linters know how it compiles.
add_library(tsan_annotations OBJECT EXCLUDE_FROM_ALL support/tsan_annotations.cc)

lockstep_add_precompiled(tests_precompiled <grpcpp/grpcpp.h> <gmock/gmock.h>)
target_link_libraries(tests_precompiled PRIVATE GTest::gmock)

function(lockstep_add_gtest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} lockstep_common GTest::gmock_main)
  if(NOT "lockstep" IN_LIST arg_LIBRARIES AND NOT arg_LABEL STREQUAL "simulation")
    target_compile_options(${name} PRIVATE -fPIC)
    target_precompile_headers(${name} REUSE_FROM tests_precompiled)
  endif()
  if(LOCKSTEP_SANITIZE STREQUAL "thread")
    target_link_libraries(${name} PRIVATE tsan_annotations)
    set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120
                       PROPERTIES LABELS ${arg_LABEL} TIMEOUT 600)
endfunction()

lockstep_add_gtest(coordinator_tests LABEL coordinator LIBRARIES lockstep_server
  SOURCES coordinator/cluster_test.cc coordinator/drift_test.cc coordinator/edges_test.cc
          coordinator/exit_test.cc coordinator/gang_test.cc coordinator/group_test.cc
          coordinator/history_test.cc coordinator/memory_test.cc coordinator/pool.cc
          coordinator/scheduler_test.cc coordinator/script.cc coordinator/storage_test.cc)
lockstep_add_gtest(simulation_tests LABEL simulation LIBRARIES lockstep_decisions
  SOURCES simulation/model_trainer.cc simulation/simulation.cc simulation/simulation_test.cc)
target_compile_options(simulation_tests PRIVATE -O1)
lockstep_add_gtest(daemon_tests LABEL daemon LIBRARIES lockstep_daemon SOURCES unit/daemon_test.cc)
add_library(broken_driver SHARED programs/broken_driver.cc)
set_target_properties(broken_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/broken_driver)
add_library(flaky_storage SHARED programs/flaky_storage.cc)
target_compile_options(flaky_storage PRIVATE -U_FORTIFY_SOURCE)
lockstep_add_gtest(wire_tests LABEL wire LIBRARIES lockstep_daemon lockstep_link lockstep_server
  SOURCES unit/wire_test.cc)
lockstep_add_gtest(unit_tests LABEL unit LIBRARIES lockstep_client
  SOURCES unit/checkpoint_test.cc unit/client_test.cc unit/folder_guards_test.cc unit/profile_test.cc
          unit/text_test.cc)
add_library(fuzz_targets STATIC fuzz/rpc_target.cc fuzz/targets.cc)
target_link_libraries(fuzz_targets PUBLIC lockstep_arrays lockstep_client lockstep_server)
lockstep_add_gtest(property_tests LABEL property LIBRARIES fuzz_targets SOURCES fuzz/property_test.cc)
# It links only with the preset `fuzz`.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cc)
target_link_libraries(fuzzer PRIVATE fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

add_library(nccl_stand_in SHARED nccl/stand_in.cc)
target_link_libraries(nccl_stand_in PRIVATE torch)
target_compile_options(nccl_stand_in PRIVATE -O1)
add_library(nccl_preload SHARED nccl/preload.cc)
target_link_libraries(nccl_preload PRIVATE nccl_stand_in lockstep absl::statusor)
add_library(fake_gpu SHARED fake_gpu/device.cc fake_gpu/operators.cc)
target_link_libraries(fake_gpu PRIVATE nccl_stand_in lockstep absl::statusor)

lockstep_add_gtest(engine_tests LABEL engine LIBRARIES lockstep nccl_stand_in
  SOURCES engine/dealing_test.cc engine/group_test.cc engine/nccl_test.cc engine/reducer_test.cc
          engine/restore_test.cc engine/resume_test.cc engine/shared_memory_test.cc
          engine/shuffle_test.cc engine/vote_test.cc)
lockstep_add_gtest(gpu_tests LABEL gpu LIBRARIES lockstep SOURCES engine/gpu_test.cc)
if(TARGET torch_cuda)
  target_sources(gpu_tests PRIVATE engine/nccl_header_test.cc)
endif()

# It comes before liblockstep in both probes, so that the functions which it interposes are called.
add_library(probe_faults SHARED programs/probe_faults.cc)
target_link_libraries(probe_faults PUBLIC nlohmann_json::nlohmann_json
  PRIVATE lockstep_proto -Wl,--push-state,--no-as-needed lockstep -Wl,--pop-state)
add_executable(probe-trainer programs/probe_trainer.cc)
target_link_libraries(probe-trainer PRIVATE probe_faults lockstep lockstep_arrays)

# The example is a project of its own. This only tells the linters how it compiles.
add_library(spirals OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/spirals.cc)
target_link_libraries(spirals PRIVATE lockstep)

# Each file under system/ drives the real programs, and is one test here.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
file(GLOB system_tests system/test_*.py)
list(FILTER system_tests EXCLUDE REGEX test_packages) # All of that is slow.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS system)
foreach(file IN LISTS system_tests)
  cmake_path(GET file STEM stem)
  string(REPLACE "test_" "system." name ${stem})
  add_test(NAME ${name} COMMAND Python3::Interpreter -m pytest -m "not slow" ${file}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS system TIMEOUT 1200 COST 100
                       ENVIRONMENT LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}
                       ENVIRONMENT_MODIFICATION PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python)
endforeach()
set_tests_properties(system.gpu PROPERTIES LABELS gpu)
# pytest's summary begins with the count of skipped tests only if no test passed or failed.
set_tests_properties(system.gpu system.partitions PROPERTIES
                     SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in")
