#pragma once

#include <poll.h>

#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "common/os/files.h"
#include "worker/collective/store.h"

namespace lockstep::collective {

// Lets the members of a group confirm, outside the backend, that all of them have completed their
// operations. NCCL needs this, because an operation can end in success, with garbage, when a peer
// aborts.
//
// The members form a tree of TCP connections, so none has more than kFanOut + 1. Each member passes
// a yes up once it has one from every child, and the root's yes comes back down. Nobody votes no: a
// member that has failed closes its connections instead. So success from Cast() proves that every
// member has called it, while an error only means that this member cannot know.
//
// Cancel() is thread-safe, and one thread makes all other calls.
class Vote {
 public:
  static constexpr int kFanOut = 8;

  Vote();

  absl::Status Connect(Store& store, const Membership& self);
  // Votes yes, and waits for the result.
  absl::Status Cast();
  // Returns an error if a neighbour has died or failed, which NCCL may never notice. It does not
  // wait.
  absl::Status CheckNeighbours() const;
  // Ends a Connect() or Cast(), now or later.
  void Cancel();
  // Closes the connections, which fails the neighbours' votes.
  void Close();

 private:
  absl::Status AcceptChildren(const Descriptor& listener, int count, std::string_view password,
                              absl::Time deadline);
  absl::Status AwaitAny(std::vector<pollfd> watched, absl::Time deadline) const;
  absl::Status Await(const Descriptor& socket, short events, absl::Time deadline) const;
  absl::Status Send(const Descriptor& socket, std::string_view bytes, absl::Time deadline) const;
  absl::Status Expect(const Descriptor& socket, std::string_view bytes, absl::Time deadline) const;

  Descriptor cancelled_;
  Descriptor parent_;
  std::vector<Descriptor> children_;
};

}  // namespace lockstep::collective
