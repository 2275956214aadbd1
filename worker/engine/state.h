#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"
#include "common/text.h"
#include "lockstep/stateful.h"

namespace lockstep::engine {

// Everything that a trainer must hold to go on with a job, apart from its position.
class State {
 public:
  using Tensors = std::map<std::string, StateDict>;

  // `part` must outlive the state. Returns false if the name is taken.
  bool Add(const std::string& name, Stateful& part) {
    return parts_.try_emplace(name, &part).second;
  }

  // The live tensors, by part.
  Tensors Collect() const;
  void Load(const Tensors& tensors);

  // The parts' names, and the type and shape of each of the model's tensors.
  Facts Describe() const;
  std::string Hash() const;
  checkpoint::Snapshot TakeSnapshot() const;

 private:
  std::map<std::string, Stateful*> parts_;
};

// A tensor's name, type and shape as safetensors writes them, without its bytes.
checkpoint::TensorView DescribeTensor(const std::string& name, const at::Tensor& tensor);

// Read-only tensors over the bytes of `parts`.
State::Tensors ViewTensors(const checkpoint::Parts& parts);

}  // namespace lockstep::engine
