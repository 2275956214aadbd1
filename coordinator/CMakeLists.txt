add_library(lockstep_core STATIC
  core/job/chart.cc
  core/cluster.cc
  core/job/drift.cc
  core/job/evaluations.cc
  core/job/exchange_version.cc
  core/job/gang.cc
  core/job/job.cc
  core/job/job_ending.cc
  core/job/job_queue.cc
  core/job/job_regroup.cc
  core/job/job_restore.cc
  core/job/job_roster.cc
  core/job/job_views.cc
  core/job/event_log.cc
  core/job/checkpoint_ledger.cc
  core/scheduling/preemption.cc
  core/scheduling/scheduler.cc
  core/job/seating.cc
  core/job/trainer.cc
  core/job/hang_detector.cc)
lockstep_add_protos(lockstep_core ${PROJECT_SOURCE_DIR} coordinator/record.proto)
target_link_libraries(lockstep_core PUBLIC lockstep_common)

# The web page's files are compiled in.
set(page_files web/page/index.html web/page/page.css web/page/page.js web/page/charts.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
set(page_names kHtml kCss kScript kCharts)
set(page_source "#pragma once\nnamespace lockstep::coordinator::page {\n")
foreach(file name IN ZIP_LISTS page_files page_names)
  file(READ ${file} text)
  string(APPEND page_source "inline constexpr char ${name}[] = R\"page(${text})page\";\n")
endforeach()
file(CONFIGURE OUTPUT generated/coordinator/page_files.h CONTENT "@page_source@}\n" @ONLY)

add_library(lockstep_server STATIC
  server/bounds.cc
  server/event_loop.cc
  server/authorizer.cc
  server/metrics.cc
  server/peers.cc
  server/rendezvous.cc
  server/server.cc
  server/services.cc
  web/web_server.cc
  storage/database.cc
  storage/sqlite.cc
  storage/window.cc)
lockstep_add_protos(lockstep_server ${PROJECT_SOURCE_DIR} coordinator/health.proto)
target_include_directories(lockstep_server SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated ${HTTPLIB_INCLUDE_DIR})
set_source_files_properties(web/web_server.cc PROPERTIES COMPILE_DEFINITIONS CPPHTTPLIB_OPENSSL_SUPPORT)
target_link_libraries(lockstep_server
  PUBLIC lockstep_core
  PRIVATE gRPC::grpc++_reflection OpenSSL::SSL prometheus-cpp::core SQLite3::SQLite3)
lockstep_precompile(lockstep_core lockstep_server)

add_executable(lockstep-coordinator main.cc)
target_link_libraries(lockstep-coordinator PRIVATE lockstep_server lockstep_command_line)
