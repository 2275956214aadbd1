add_library(lockstep_client STATIC
  client.cc
  cluster_commands.cc
  display.cc
  export_command.cc
  ignore_rules.cc
  job_file.cc
  json.cc
  local_cluster.cc
  pack.cc
  profile.cc
  run_command.cc
  tables.cc
  yaml_reader.cc)
target_link_libraries(lockstep_client
  PUBLIC lockstep_checkpoint
  PRIVATE nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp)

add_executable(lockstep_cli main.cc)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_cli PRIVATE lockstep_client lockstep_command_line)
