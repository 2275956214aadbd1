#include "worker/runtime/runtime.h"

#include <malloc.h>

#include <climits>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

#include "lockstep/process.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {
namespace {

thread_local bool reports_refusals = true;

// SplitMix64's finalizer: each bit of the input affects every bit of the result.
uint64_t Mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111eb;
  return value ^ (value >> 31U);
}

std::vector<at::Generator> Generators(c10::Device device) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(c10::kCPU)};
  if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

}  // namespace

void FailJob(const std::string& message) {
  if (reports_refusals) ReportFailure({.message = ValidUtf8(message), .permanent = true});
  throw Error(message);
}

Undo KeepRefusalsHere() {
  return [before = std::exchange(reports_refusals, false)] { reports_refusals = before; };
}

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

uint64_t SeedFor(int64_t seed, RandomUse use, int64_t major, int64_t minor) {
  uint64_t mixed = 0;
  for (const int64_t part : {seed, static_cast<int64_t>(use), major, minor}) {
    mixed = Mix(mixed ^ static_cast<uint64_t>(part));
  }
  return mixed;
}

void SeedRandom(c10::Device device, uint64_t seed) {
  for (at::Generator& generator : Generators(device)) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

Undo RememberRandom(c10::Device device) {
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  for (at::Generator& generator : Generators(device)) {
    const std::scoped_lock lock(generator.mutex());
    states.emplace_back(generator, generator.get_state());
  }
  return [states]() mutable {
    for (auto& [generator, state] : states) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  };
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
