#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"
#include "common/text.h"
#include "lockstep/stateful.h"
#include "worker/engine/gradient_order.h"
#include "worker/engine/save_request.h"
#include "worker/engine/snapshot.h"

namespace lockstep::engine {

inline constexpr char kOptimizerPart[] = "optimizer";
// The part with the Run's own values. Every job has it, and it is stored only if it has any.
inline constexpr char kValuesPart[] = "values";

// Everything that a trainer must hold to go on with a job, apart from its position.
class State {
 public:
  using Tensors = std::map<std::string, StateDict>;

  // `parameters` are the model's.
  explicit State(std::vector<at::Tensor> parameters = {})
      : gradient_order_(std::move(parameters)) {}

  // `part` must outlive the state. Returns false if the name is taken.
  bool Add(const std::string& name, Stateful& part) {
    return parts_.try_emplace(name, &part).second;
  }

  // It goes to a joiner with the rest, and decides the tags and files of a snapshot.
  SaveRequest& request() { return request_; }

  // This goes to a joiner too, and is never stored.
  GradientOrder& gradient_order() { return gradient_order_; }

  // The live tensors, by part.
  Tensors Collect() const;
  void Load(const Tensors& tensors);

  // The parts' names, and the type and shape of each of the model's tensors.
  Facts Describe() const;
  std::string Hash() const;

  // On a GPU, the optimizer's state is copied beside the next step's forward and backward passes.
  Snapshot TakeSnapshot() const;
  // Makes the current stream wait for that copy. Call it before any code that may change the state.
  void AwaitSnapshot() const;

 private:
  Tensors Stored() const;

  std::map<std::string, Stateful*> parts_;
  SaveRequest request_;
  GradientOrder gradient_order_;
  mutable std::shared_ptr<c10::Event> snapshot_copied_;
};

// Read-only tensors over the bytes of `parts`.
State::Tensors ViewTensors(const checkpoint::Parts& parts);

}  // namespace lockstep::engine
