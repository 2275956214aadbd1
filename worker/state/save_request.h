#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "lockstep/stateful.h"

namespace lockstep::engine {

// The program's calls of `save` since the last step, which no checkpoint has answered yet.
class SaveRequest final : public Stateful {
 public:
  // Refuses names that a checkpoint or an export could not hold. With a tag it copies `model`
  // to the host, as the program may change that before the checkpoint is taken.
  void Add(const std::optional<std::string>& tag, const std::map<std::string, std::string>& files,
           const Stateful& model);
  void Clear() { entries_.clear(); }

  bool pending() const { return !entries_.empty(); }
  std::set<std::string> tags() const;
  // Their bytes, by name.
  StateDict files() const;
  StateDict ModelAt(const std::string& tag) const;

  StateDict state_dict() const override { return entries_; }
  void load_state_dict(const StateDict& state) override { entries_ = state; }

 private:
  // "tag/NAME", where no tag is the empty name, "file/NAME" and "model/TAG/NAME".
  StateDict entries_;
};

}  // namespace lockstep::engine
