#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "lockstep/stateful.h"

namespace lockstep::engine {

// Collects the program's calls of `save` since the last step, until a checkpoint is taken for them.
// It is Stateful so that a joining trainer learns of a pending request. Not thread-safe.
class SaveRequest final : public Stateful {
 public:
  // Fails the job on a name that a checkpoint or an export could not hold. With a tag, it copies
  // `model` to the host, because the program may change the model before the checkpoint is taken.
  void Add(const std::optional<std::string>& tag, const std::map<std::string, std::string>& files,
           const Stateful& model);
  void Clear() { entries_.clear(); }

  bool pending() const { return !entries_.empty(); }
  std::set<std::string> tags() const;
  // Returns each file's bytes by its name.
  StateDict files() const;
  // Returns the model as it was when the program asked for `tag`.
  StateDict ModelAt(const std::string& tag) const;

  StateDict state_dict() const override { return entries_; }
  void load_state_dict(const StateDict& state) override { entries_ = state; }

 private:
  // The keys are "tag/NAME", "file/NAME" and "model/TAG/NAME". A call without a tag has the empty
  // name.
  StateDict entries_;
};

}  // namespace lockstep::engine
