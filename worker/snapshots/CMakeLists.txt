add_library(lockstep_snapshots STATIC
  archive.cc
  job_snapshots.cc
  keeper.cc
  part.cc
  peers.cc
  script_connection.cc
  shelf.cc)
lockstep_add_protos(lockstep_snapshots ${PROJECT_SOURCE_DIR} worker/snapshots/messages.proto)
target_link_libraries(lockstep_snapshots PUBLIC lockstep_checkpoint PRIVATE OpenSSL::Crypto)
lockstep_precompile(lockstep_snapshots)
