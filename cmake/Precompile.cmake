# Parsing the headers of Protobuf, Abseil and gRPC takes longer than compiling most of our files.
# A precompiled header is good only with the flags that it was made with, so a folder with
# other flags makes its own.

set(LOCKSTEP_COMMON_HEADERS
  <algorithm> <filesystem> <functional> <future> <iostream> <map> <optional> <ranges> <set> <thread>
  <absl/log/check.h> <absl/random/random.h> <absl/status/statusor.h> <absl/strings/str_format.h>
  <absl/strings/str_join.h> <absl/strings/str_split.h> <absl/synchronization/mutex.h>
  <google/protobuf/generated_message_tctable_decl.h> <google/protobuf/map_field.h>
  <google/protobuf/message.h>)

# Makes the target `name`, which precompiles the common headers and the ones in ARGN.
function(lockstep_add_precompiled name)
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE protobuf::libprotobuf gRPC::grpc++)
  target_precompile_headers(${name} PRIVATE ${LOCKSTEP_COMMON_HEADERS} ${ARGN})
endfunction()

lockstep_add_precompiled(lockstep_precompiled <grpcpp/grpcpp.h>)

function(lockstep_precompile)
  foreach(target IN LISTS ARGN)
    target_precompile_headers(${target} REUSE_FROM lockstep_precompiled)
  endforeach()
endfunction()
