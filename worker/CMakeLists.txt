add_library(lockstep_link STATIC link/grpc_control.cc link/grpc_store.cc
  link/local_control.cc link/pulse.cc)
target_link_libraries(lockstep_link PUBLIC lockstep_common PRIVATE lockstep_decisions)

# The engine, the collectives and the link. Users link them as the one library `lockstep`.
add_library(lockstep SHARED
  collective/c10d.cc
  collective/cuda.cc
  collective/gloo.cc
  collective/group.cc
  collective/host_memory.cc
  collective/host_sum.cc
  collective/hosts.cc
  collective/links.cc
  collective/nccl.cc
  collective/nccl_api.cc
  collective/shared_memory.cc
  collective/store.cc
  collective/vote.cc
  engine/autograd_graph.cc
  engine/buffers.cc
  engine/byte_stream.cc
  engine/dealer.cc
  engine/definition.cc
  engine/digest.cc
  engine/evaluator.cc
  engine/forward.cc
  engine/forward_writes.cc
  engine/gradients.cc
  engine/host_norm.cc
  engine/kernel_settings.cc
  engine/layout.cc
  engine/loop.cc
  engine/member.cc
  engine/model.cc
  engine/module.cc
  engine/optimizers.cc
  engine/overlapping_reducer.cc
  engine/prefetcher.cc
  engine/process.cc
  engine/restore.cc
  engine/run.cc
  engine/runtime.cc
  engine/sampler.cc
  engine/save_request.cc
  engine/saver.cc
  engine/snapshot.cc
  engine/sparse_gradients.cc
  engine/state.cc
  engine/stepper.cc
  engine/tally.cc
  engine/tensors.cc
  engine/ties.cc
  engine/torch_optimizer.cc
  engine/transfer.cc
  engine/tree_reducer.cc
  engine/work_timer.cc)
target_include_directories(lockstep PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(lockstep PUBLIC cxx_std_20)
target_link_libraries(lockstep PUBLIC torch
  PRIVATE "$<BUILD_INTERFACE:lockstep_checkpoint;lockstep_link;absl::leak_check>")
target_link_options(lockstep PRIVATE LINKER:--no-undefined)
target_precompile_headers(lockstep PRIVATE ${LOCKSTEP_COMMON_HEADERS} <ATen/core/Tensor.h>)
set_source_files_properties(collective/gloo.cc PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}/collective/gloo_declarations)
set_source_files_properties(collective/host_sum.cc PROPERTIES COMPILE_OPTIONS -fopenmp-simd)

add_library(lockstep_daemon STATIC
  daemon/code_copy.cc
  daemon/daemon.cc
  daemon/job_folders.cc
  daemon/last_words.cc
  daemon/launch.cc
  daemon/slots.cc
  daemon/supervisor.cc
  daemon/uplink.cc
  daemon/watchdog.cc)
target_link_libraries(lockstep_daemon PUBLIC lockstep_common)
lockstep_precompile(lockstep_daemon lockstep_link)
add_executable(lockstep-worker daemon/main.cc)
target_link_libraries(lockstep-worker PRIVATE lockstep_daemon lockstep_command_line)

add_library(lockstep_arrays STATIC trainer/array.cc trainer/zip.cc)
target_link_libraries(lockstep_arrays PUBLIC lockstep_checkpoint PRIVATE ZLIB::ZLIB)
add_executable(lockstep-trainer
  trainer/datasets.cc trainer/export.cc trainer/main.cc trainer/models.cc trainer/train.cc)
target_link_libraries(lockstep-trainer PRIVATE lockstep lockstep_arrays absl::log_initialize)
