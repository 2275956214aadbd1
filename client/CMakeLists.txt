add_library(lockstep_client STATIC
  certificates.cc
  checkpoint_source.cc
  checkpoints_command.cc
  client.cc
  cluster_commands.cc
  credentials_command.cc
  dashboard.cc
  display.cc
  doctor_command.cc
  export_command.cc
  git_ignore.cc
  ignore_rules.cc
  job_file.cc
  json.cc
  local_cluster.cc
  pack.cc
  profile.cc
  run_command.cc
  secrets.cc
  selftest_command.cc
  tables.cc
  tensorboard.cc
  yaml_reader.cc)
target_link_libraries(lockstep_client
  PUBLIC lockstep_checkpoint
  PRIVATE absl::crc32c nlohmann_json::nlohmann_json OpenSSL::Crypto yaml-cpp::yaml-cpp)
lockstep_precompile(lockstep_client)

add_executable(lockstep_cli main.cc)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_cli PRIVATE lockstep_client lockstep_command_line)
