#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "worker/collective/hosts.h"

namespace lockstep::collective {

// Maps the memory that a host's members share, and keeps a barrier within it. It reports failure by
// throwing. Interrupt() is thread-safe, and one thread makes all other calls.
class HostMemory {
 public:
  // An area is small enough that what one member writes is still in the cache when another reads
  // it.
  static constexpr size_t kAreaBytes = 256 << 10;
  static size_t BytesFor(int members);

  explicit HostMemory(HostShare share);
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Returns an area of kAreaBytes. Each member has one, and the area at size() is common to all.
  std::byte* area(int index) const;

  // Returns once every member has called it, and makes their earlier writes visible. It throws if
  // some member never will call it.
  void Barrier();
  // Throws if a member is gone or was interrupted.
  void CheckMembers() const;
  // Makes every barrier that this member has not reached fail, on all members.
  void Interrupt();

 private:
  struct Header;

  // Returns whether no other member runs on this member's core. Spinning would keep such a member
  // from arriving.
  bool HasCoreToItself();

  const int rank_;
  const int size_;
  const std::vector<Descriptor> liveness_sockets_;
  Header* header_;
  // The value that the shared count has once all members have reached this member's last barrier.
  uint32_t arrivals_ = 0;
};

}  // namespace lockstep::collective
