#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/store.h"
#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "lockstep/stateful.h"
#include "worker/state/digest.h"
#include "worker/state/layout.h"
#include "worker/state/model.h"
#include "worker/state/save_request.h"
#include "worker/state/snapshot.h"

namespace lockstep::engine {

inline constexpr char kOptimizerPart[] = "optimizer";
// This part holds the Run's own values. Every job has it, but it is stored only if it is not empty.
inline constexpr char kValuesPart[] = "values";
// This part holds the model's buffers with persistent=False, and is also stored only if it is not
// empty. No registered part can have this name.
inline constexpr char kUnsavedBuffersPart[] = "unsaved-buffers";
// This part holds EarlierPasses, and is stored only in the middle of a step.
inline constexpr char kEarlierPassesPart[] = "earlier-passes";
// This part gives a model the structure for its tensors, and so is loaded first.
inline constexpr char kModelSettingsPart[] = "model_settings";
// This tensor of the model's settings holds the modules' plain attributes.
inline constexpr char kAttributesTensor[] = "attributes";

// Everything that a trainer must hold to go on with a job, apart from its position. The state
// consists of named *parts*, such as the model and the optimizer, which it refers to but does not
// own. Not thread-safe.
class State {
 public:
  using Tensors = std::map<std::string, StateDict>;

  // `part` must outlive the state. Returns false if the name is taken.
  bool Add(const std::string& name, Stateful& part) {
    return parts_.try_emplace(name, &part).second;
  }

  // The pending request goes to a joining trainer with the parts, and decides the tags and files of
  // a snapshot.
  SaveRequest& request() { return request_; }

  // The layout goes to a joining trainer too, but is never stored.
  Layout& layout() { return layout_; }

  // Returns the live tensors by part, with the request and the layout. Load() takes the same.
  Tensors Collect() const;
  void Load(const Tensors& tensors);
  Model& model() const { return dynamic_cast<Model&>(*parts_.at(checkpoint::kModelPart)); }

  // Returns the parts' names, and the type and shape of each of the model's tensors.
  JobFingerprint Describe() const;
  // Hashes the parts. It leaves out unsaved buffers and plain attributes, which include each
  // trainer's own caches and counters.
  StateDigest Digest(c10::Device device) const;

  // Copies the state to host memory. On a GPU, the optimizer's state is copied beside the next
  // step's forward and backward passes.
  Snapshot TakeSnapshot() const;
  // Makes the current stream wait for that copy. Call this before any code that may change the
  // state.
  void AwaitSnapshot() const;

 private:
  Tensors PartTensors() const;

  std::map<std::string, Stateful*> parts_;
  SaveRequest request_;
  Layout layout_;
  mutable std::shared_ptr<c10::Event> snapshot_copied_;
};

// Returns read-only tensors over the bytes of `parts`.
State::Tensors ViewTensors(const checkpoint::Parts& parts);

}  // namespace lockstep::engine
