#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <c10/core/Event.h>

#include "common/base/hash.h"
#include "worker/state/model.h"

// Short hashes of tensors, by which trainers tell whether they still hold the same state.
namespace lockstep::engine {

// Returns 64 bits of the hash of what `hasher` has seen.
uint64_t ShortHash(const Hasher& hasher);

// Hashes tensors on their own device, so that a GPU's are not copied and the host does not wait.
// Not thread-safe.
class Digester {
 public:
  explicit Digester(c10::Device device) : device_(device) {}

  // Returns an int64 scalar on the device. All of `tensors` must be on that device.
  at::Tensor Digest(std::vector<at::Tensor> tensors);

 private:
  const c10::Device device_;
  // An odd number for each column and row of a chunk. The first Digest() on a GPU makes them.
  at::Tensor factors_;
};

// A hash of each part of the state. The model's tensors are hashed in a few groups, so that a
// difference can be located.
class StateDigest {
 public:
  // For tensors on a GPU, this only queues the work.
  StateDigest(const std::map<std::string, StateDict>& parts, c10::Device device);

  // Returns the hashes, under names that can be shown to the user. It waits for the queued work if
  // need be.
  std::map<std::string, uint64_t> Read() const;

 private:
  std::map<std::string, uint64_t> of_host_tensors_;
  // The names of the hashes that cover tensors on the device, and the digests of those tensors.
  std::vector<std::string> on_device_;
  at::Tensor downloaded_;
  std::shared_ptr<c10::Event> done_;
};

// The slice of a model's parameters that the trainers compare within one step's reduction. Each
// step takes the next slice.
struct SpotCheck {
  // Every byte is compared once in this many steps.
  static constexpr int64_t kPeriod = 100;

  SpotCheck(const NamedTensors& parameters, int64_t step);

  std::vector<at::Tensor> bytes;
  // Names the parameters that the bytes belong to, for the user.
  std::string subject;
};

}  // namespace lockstep::engine
