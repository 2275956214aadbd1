#include "worker/runtime/torch_settings.h"

#include <malloc.h>

#include <climits>
#include <csignal>
#include <cstdlib>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

namespace lockstep::engine {

void PrepareProcess(c10::Device device, bool reproducible) {
  // A write to a dead peer must be an error, not this trainer's own death.
  (void)std::signal(SIGPIPE, SIG_IGN);
  if (device.is_cpu()) {
    // By default malloc hands each large tensor back to the kernel, and the next step pays a page
    // fault for every 4 KB of it.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
  }
  if (!reproducible) return;

  at::globalContext().setDeterministicAlgorithms(/*b=*/true, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  at::globalContext().setDeterministicCuDNN(true);
  at::globalContext().setBenchmarkCuDNN(false);
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  // CPU kernels split their sums among the threads, whose number would vary with the slot.
  at::set_num_threads(1);
}

Undo EnterAutocast(c10::Device device, bool enabled) {
  if (!enabled) return [] {};
  const c10::DeviceType type = device.type();
  Undo undo = [type, was_enabled = at::autocast::is_autocast_enabled(type),
               dtype = at::autocast::get_autocast_dtype(type)] {
    // The cached copies of the weights would be stale after the next update.
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(type, was_enabled);
    at::autocast::set_autocast_dtype(type, dtype);
  };
  at::autocast::set_autocast_enabled(type, true);
  at::autocast::set_autocast_dtype(type, at::kBFloat16);
  at::autocast::increment_nesting();
  return undo;
}

}  // namespace lockstep::engine
