#pragma once

#include <compare>
#include <ostream>
#include <string>
#include <utility>

namespace lockstep {

// An Id is a string that names one kind of thing, so that the compiler rejects a mix-up of kinds.
// Messages and the database hold ids as plain strings. The empty id means "none".
template <typename Kind>
class Id {
 public:
  Id() = default;
  explicit Id(std::string text) : text_(std::move(text)) {}

  const std::string& str() const { return text_; }
  bool empty() const { return text_.empty(); }

  auto operator<=>(const Id&) const = default;

  template <typename State>
  friend State AbslHashValue(State state, const Id& id) {
    return State::combine(std::move(state), id.text_);
  }
  template <typename Sink>
  friend void AbslStringify(Sink& sink, const Id& id) {
    sink.Append(id.text_);
  }
  friend std::ostream& operator<<(std::ostream& out, const Id& id) { return out << id.text_; }

 private:
  std::string text_;
};

using JobId = Id<struct JobKind>;
// A WorkerId names one worker process, whereas a node keeps its name across restarts.
using WorkerId = Id<struct WorkerKind>;
// A TrainerId names one trainer process. Its replacement gets a new id.
using TrainerId = Id<struct TrainerKind>;
// A LeaseId names the right to write one checkpoint.
using LeaseId = Id<struct LeaseKind>;

}  // namespace lockstep
