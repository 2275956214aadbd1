add_library(lockstep_decisions STATIC
  decisions/cluster.cc
  decisions/evaluations.cc
  decisions/gang.cc
  decisions/job.cc
  decisions/job_regroup.cc
  decisions/job_roster.cc
  decisions/job_views.cc
  decisions/journal.cc
  decisions/ledger.cc
  decisions/seating.cc
  decisions/trainer.cc
  decisions/vitals.cc)
lockstep_add_protos(lockstep_decisions ${PROJECT_SOURCE_DIR} coordinator/record.proto)
target_link_libraries(lockstep_decisions PUBLIC lockstep_common)

add_library(lockstep_server STATIC
  edges/dispatcher.cc
  edges/rendezvous.cc
  edges/server.cc
  edges/services.cc
  persistence/database.cc
  persistence/sqlite.cc)
target_link_libraries(lockstep_server PUBLIC lockstep_decisions PRIVATE SQLite3::SQLite3)

add_executable(lockstep-coordinator main.cc)
target_link_libraries(lockstep-coordinator PRIVATE lockstep_server lockstep_command_line)
