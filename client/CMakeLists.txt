add_library(lockstep_client STATIC
  cluster/client.cc
  cluster/local_cluster.cc
  exit_status.cc
  job/git_ignore.cc
  job/ignore_rules.cc
  job/job_file.cc
  job/pack.cc
  job/secrets.cc
  job/series.cc
  job/spelling.cc
  job/yaml_reader.cc
  launch/key_mismatch.cc
  launch/meeting_point.cc
  launch/node_run.cc
  launch/rendezvous.cc
  launch/shared_secret.cc
  output/dashboard.cc
  output/display.cc
  output/json.cc
  output/profile.cc
  output/report.cc
  output/tables.cc
  output/tensorboard.cc)
target_link_libraries(lockstep_client
  PUBLIC lockstep_checkpoint
  PRIVATE absl::crc32c nlohmann_json::nlohmann_json OpenSSL::Crypto yaml-cpp::yaml-cpp)

# Every file that includes CLI11 is in this target, so that a unity build compiles CLI11 once, and
# the tests do not wait for it.
add_executable(lockstep_cli
  commands/cancel.cc
  commands/checkpoint_source.cc
  commands/checkpoints.cc
  commands/commands.cc
  commands/completion.cc
  commands/credentials.cc
  commands/doctor.cc
  commands/drain.cc
  commands/events.cc
  commands/export.cc
  commands/list.cc
  commands/logs.cc
  commands/nodes.cc
  commands/pause.cc
  commands/profile.cc
  commands/rehearse.cc
  commands/resume.cc
  commands/run.cc
  commands/scale.cc
  commands/selftest.cc
  commands/status.cc
  commands/submit.cc
  commands/wait.cc
  commands/watch.cc
  job/job_flags.cc
  job/torchrun_flags.cc
  main.cc)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_cli
  PRIVATE lockstep_client lockstep_command_line nlohmann_json::nlohmann_json)
target_compile_options(lockstep_cli PRIVATE -fPIC) # The precompiled header was made with it.
lockstep_precompile(lockstep_client lockstep_cli)
