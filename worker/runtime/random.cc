#include "worker/runtime/random.h"

#include <mutex>
#include <utility>
#include <vector>

#include <ATen/Context.h>

namespace lockstep::engine {
namespace {

// This is SplitMix64's finalizer. Each bit of the input affects every bit of the result.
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

}  // namespace lockstep::engine
