add_library(lockstep_client STATIC
  cluster/certificates.cc
  cluster/client.cc
  cluster/local_cluster.cc
  commands/checkpoint_source.cc
  commands/checkpoints.cc
  commands/cluster_commands.cc
  commands/credentials.cc
  commands/doctor.cc
  commands/export.cc
  commands/run.cc
  commands/selftest.cc
  job/git_ignore.cc
  job/ignore_rules.cc
  job/job_file.cc
  job/pack.cc
  job/secrets.cc
  job/yaml_reader.cc
  output/dashboard.cc
  output/display.cc
  output/json.cc
  output/profile.cc
  output/tables.cc
  output/tensorboard.cc)
target_link_libraries(lockstep_client
  PUBLIC lockstep_checkpoint
  PRIVATE absl::crc32c nlohmann_json::nlohmann_json OpenSSL::Crypto yaml-cpp::yaml-cpp)
lockstep_precompile(lockstep_client)

add_executable(lockstep_cli main.cc)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_cli PRIVATE lockstep_client lockstep_command_line)
