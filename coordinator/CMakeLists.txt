add_library(lockstep_decisions STATIC
  decisions/chart.cc
  decisions/cluster.cc
  decisions/drift.cc
  decisions/evaluations.cc
  decisions/exchange_version.cc
  decisions/gang.cc
  decisions/job.cc
  decisions/job_ending.cc
  decisions/job_queue.cc
  decisions/job_regroup.cc
  decisions/job_restore.cc
  decisions/job_roster.cc
  decisions/job_views.cc
  decisions/journal.cc
  decisions/ledger.cc
  decisions/preemption.cc
  decisions/scheduler.cc
  decisions/seating.cc
  decisions/trainer.cc
  decisions/vitals.cc)
lockstep_add_protos(lockstep_decisions ${PROJECT_SOURCE_DIR} coordinator/record.proto)
target_link_libraries(lockstep_decisions PUBLIC lockstep_common)

# The web page's files are compiled in.
set(page_files page/index.html page/page.css page/page.js page/charts.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
set(page_names kHtml kCss kScript kCharts)
set(page_source "#pragma once\nnamespace lockstep::coordinator::page {\n")
foreach(file name IN ZIP_LISTS page_files page_names)
  file(READ ${file} text)
  string(APPEND page_source "inline constexpr char ${name}[] = R\"page(${text})page\";\n")
endforeach()
file(CONFIGURE OUTPUT generated/coordinator/page_files.h CONTENT "@page_source@}\n" @ONLY)

add_library(lockstep_server STATIC
  edges/bounds.cc
  edges/dispatcher.cc
  edges/gate.cc
  edges/metrics.cc
  edges/peers.cc
  edges/rendezvous.cc
  edges/server.cc
  edges/services.cc
  edges/web.cc
  persistence/database.cc
  persistence/sqlite.cc
  persistence/window.cc)
lockstep_add_protos(lockstep_server ${PROJECT_SOURCE_DIR} coordinator/health.proto)
target_include_directories(lockstep_server SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated ${HTTPLIB_INCLUDE_DIR})
set_source_files_properties(edges/web.cc PROPERTIES COMPILE_DEFINITIONS CPPHTTPLIB_OPENSSL_SUPPORT)
target_link_libraries(lockstep_server
  PUBLIC lockstep_decisions
  PRIVATE gRPC::grpc++_reflection OpenSSL::SSL prometheus-cpp::core SQLite3::SQLite3)
lockstep_precompile(lockstep_decisions lockstep_server)

add_executable(lockstep-coordinator main.cc)
target_link_libraries(lockstep-coordinator PRIVATE lockstep_server lockstep_command_line)
