#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <c10/core/Event.h>

#include "common/base/hash.h"
#include "worker/state/model.h"

// Sums up tensors in a few bits, by which trainers tell whether they still hold the same.
namespace lockstep::engine {

// 64 bits of what `hasher` has seen.
uint64_t ShortHash(const Hasher& hasher);

// Hashes tensors where they are, so a GPU's stay there and the host does not wait.
class Digester {
 public:
  explicit Digester(c10::Device device) : device_(device) {}

  // An int64 scalar on the device, which all of `tensors` must be on.
  at::Tensor Digest(std::vector<at::Tensor> tensors);

 private:
  const c10::Device device_;
  // An odd number for each column and row of a chunk. They are made on first use.
  at::Tensor factors_;
};

// A hash of each of the state's parts, and of the model's tensors in a few groups.
class StateDigest {
 public:
  // It only queues the work for tensors that are on a GPU.
  StateDigest(const std::map<std::string, StateDict>& parts, c10::Device device);

  // The hashes, under names for people. It waits for that work if it is not done yet.
  std::map<std::string, uint64_t> Read() const;

 private:
  std::map<std::string, uint64_t> of_host_tensors_;
  // The pieces that have tensors on the device, and the digests of those.
  std::vector<std::string> on_device_;
  at::Tensor downloaded_;
  std::shared_ptr<c10::Event> done_;
};

// The part of a model's parameters that the trainers compare within one step's reduction.
struct SpotCheck {
  // The steps after which every byte has had its turn.
  static constexpr int64_t kPeriod = 100;

  SpotCheck(const NamedTensors& parameters, int64_t step);

  std::vector<at::Tensor> bytes;
  // Which parameters those are of, for people.
  std::string subject;
};

}  // namespace lockstep::engine
