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
  // Refuses names that a checkpoint or an export could not hold.
  void Add(const std::optional<std::string>& tag, const std::map<std::string, std::string>& files);
  void Clear() { entries_.clear(); }

  bool pending() const { return !entries_.empty(); }
  std::set<std::string> tags() const;
  // Their bytes, by name.
  StateDict files() const;

  StateDict state_dict() const override { return entries_; }
  void load_state_dict(const StateDict& state) override { entries_ = state; }

 private:
  // "tag/NAME", where no tag is the empty name, and "file/NAME".
  StateDict entries_;
};

}  // namespace lockstep::engine
