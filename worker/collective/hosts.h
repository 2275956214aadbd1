#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/os/files.h"
#include "worker/collective/store.h"

namespace lockstep::collective {

// One member's hold on the memory that its host's members share.
struct HostShare {
  // Among those members.
  int rank = 0;
  int size = 1;
  // It has no name, so the kernel frees it with its last user, however that one ends.
  Descriptor file;
  // The first member's connections to the others, or another's to the first. They only ever close.
  std::vector<Descriptor> lifelines;
};

// Finds out which members of a generation can share memory, and hands it to them.
//
// Members are on one host if they have the same kernel, network namespace, user and address. The
// first of them *leads* it. A host that cannot get the memory counts as one host for each member.
class Hosts {
 public:
  // Every member must call it. A host of n members gets `bytes_for(n)` in `folder`.
  static absl::StatusOr<Hosts> Find(Store& store, const Membership& self, const std::string& folder,
                                    size_t (*bytes_for)(int));

  // The ranks that lead a host, in order.
  const std::vector<int>& leaders() const { return leaders_; }
  // Why this member leads a host that has no shared memory, if it does.
  const std::string& warning() const { return warning_; }

  // Call it once every member is known to have returned from Find().
  absl::StatusOr<HostShare> TakeShare(absl::Duration timeout);

 private:
  absl::Status HandOut();
  absl::Status Receive(absl::Duration timeout);

  std::vector<int> leaders_;
  std::string warning_;
  Descriptor listener_;
  HostShare share_;
};

}  // namespace lockstep::collective
