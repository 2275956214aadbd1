#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"
#include "common/base/text.h"
#include "lockstep/stateful.h"
#include "worker/state/digest.h"
#include "worker/state/layout.h"
#include "worker/state/save_request.h"
#include "worker/state/snapshot.h"

namespace lockstep::engine {

inline constexpr char kOptimizerPart[] = "optimizer";
// The part with the Run's own values. Every job has it, and it is stored only if it has any.
inline constexpr char kValuesPart[] = "values";
// The same goes for the model's buffers with persistent=False. No registered part can have this
// name.
inline constexpr char kUnsavedBuffersPart[] = "unsaved-buffers";
// The part that gives a model the structure for its tensors, and so is loaded first.
inline constexpr char kModelSettingsPart[] = "model_settings";
// Its tensor with the modules' plain attributes.
inline constexpr char kAttributesTensor[] = "attributes";

// Everything that a trainer must hold to go on with a job, apart from its position.
class State {
 public:
  using Tensors = std::map<std::string, StateDict>;

  // `part` must outlive the state. Returns false if the name is taken.
  bool Add(const std::string& name, Stateful& part) {
    return parts_.try_emplace(name, &part).second;
  }

  // It goes to a joiner with the rest, and decides the tags and files of a snapshot.
  SaveRequest& request() { return request_; }

  // This goes to a joiner too, and is never stored.
  Layout& layout() { return layout_; }

  // The live tensors, by part.
  Tensors Collect() const;
  void Load(const Tensors& tensors);

  // The parts' names, and the type and shape of each of the model's tensors.
  JobFingerprint Describe() const;
  // It leaves out unsaved buffers and plain attributes, among which are each
  // trainer's own caches and counters.
  StateDigest Digest(c10::Device device) const;

  // On a GPU, the optimizer's state is copied beside the next step's forward and backward passes.
  Snapshot TakeSnapshot() const;
  // Makes the current stream wait for that copy. Call it before any code that may change the state.
  void AwaitSnapshot() const;

 private:
  Tensors OfParts() const;

  std::map<std::string, Stateful*> parts_;
  SaveRequest request_;
  Layout layout_;
  mutable std::shared_ptr<c10::Event> snapshot_copied_;
};

// Read-only tensors over the bytes of `parts`.
State::Tensors ViewTensors(const checkpoint::Parts& parts);

}  // namespace lockstep::engine
