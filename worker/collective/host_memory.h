#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "worker/collective/hosts.h"

namespace lockstep::collective {

// The memory that a host's members share, and a barrier within it. It reports failure by throwing.
// Interrupt() is thread-safe, and the rest belongs to one thread.
class HostMemory {
 public:
  // Small enough that what one member writes is still in the cache when another reads it.
  static constexpr size_t kAreaBytes = 256 << 10;
  static size_t BytesFor(int members);

  explicit HostMemory(HostShare share);
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // There is one for each member, and a last one for all.
  std::byte* area(int index) const;

  // Returns once every member has called it, and makes their earlier writes visible. It throws if
  // one never will.
  void Barrier();
  // Throws if a member is gone or was interrupted.
  void CheckMembers() const;
  // Fails what cannot be completed without this member, on all members.
  void Interrupt();

 private:
  struct Header;

  // As far as the other members go, which its spinning would keep from arriving.
  bool HasCoreToItself();

  const int rank_;
  const int size_;
  const std::vector<Descriptor> lifelines_;
  Header* header_;
  // What the count of arrivals is after this member's last barrier.
  uint32_t arrivals_ = 0;
};

}  // namespace lockstep::collective
