add_library(lockstep_common STATIC
  address.cc
  batch_sizes.cc
  code.cc
  credentials.cc
  devices.cc
  files.cc
  gpu_driver.cc
  hash.cc
  job_spec.cc
  messages.cc
  narration.cc
  process.cc
  rpc.cc
  text.cc
  tokens.cc)
lockstep_precompile(lockstep_common)
target_link_libraries(lockstep_common
  PUBLIC lockstep_proto absl::check absl::log absl::random_random absl::status absl::statusor
         absl::str_format absl::strings absl::synchronization absl::time
  PRIVATE xxhash::xxhash ${CMAKE_DL_LIBS})

# For the programs' main files.
add_library(lockstep_command_line INTERFACE)
target_link_libraries(lockstep_command_line INTERFACE CLI11::CLI11 absl::log_initialize)
target_compile_definitions(lockstep_command_line INTERFACE LOCKSTEP_VERSION="${PROJECT_VERSION}")
