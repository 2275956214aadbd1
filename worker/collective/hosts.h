#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/os/files.h"
#include "worker/collective/store.h"

namespace lockstep::collective {

// One member's handle on the memory that its host's members share.
struct HostShare {
  // The rank and the size count only the members on this host.
  int rank = 0;
  int size = 1;
  // The file has no name, so the kernel frees it with its last user, however that process ends.
  Descriptor file;
  // The host leader's connections to the other members, or another member's connection to the host
  // leader. They carry no data once the file is handed over: a closed one shows that a member is
  // gone.
  std::vector<Descriptor> liveness_sockets;
};

// Finds out which members of a generation can share memory, and hands that memory to them.
//
// Members are on one *host* if they have the same kernel, network namespace, user and address. The
// lowest rank among them is the *host leader*, which has nothing to do with the job's leader. A
// host that cannot get the memory counts as one host for each member. Not thread-safe.
class Hosts {
 public:
  // Every member must call this. A host of n members gets `bytes_for(n)` bytes in `folder`.
  static absl::StatusOr<Hosts> Find(Store& store, const Membership& self, const std::string& folder,
                                    size_t (*bytes_for)(int));

  // Returns the ranks of the host leaders, in order.
  const std::vector<int>& leaders() const { return leaders_; }
  // If this member could not get shared memory for its host, returns why.
  const std::string& warning() const { return warning_; }

  // Passes the memory from the host leader to the other members. Call this once every member is
  // known to have returned from Find().
  absl::StatusOr<HostShare> TakeShare(absl::Duration timeout);

 private:
  absl::Status SendToPeers();
  absl::Status Receive(absl::Duration timeout);

  std::vector<int> leaders_;
  std::string warning_;
  Descriptor listener_;
  HostShare share_;
};

}  // namespace lockstep::collective
