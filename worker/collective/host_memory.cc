#include "worker/collective/host_memory.h"

#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <span>
#include <stdexcept>
#include <system_error>

namespace lockstep::collective {
namespace {

constexpr size_t kHeaderBytes = 8192;
// A member spins this long before it sleeps. Within a sum the members arrive close together, and
// waking a sleeper would take longer than the wait.
constexpr std::chrono::microseconds kSpin(300);
// A member's death wakes nobody, so a sleeping member checks for one this often.
constexpr timespec kLivenessCheckInterval{.tv_nsec = 2'000'000};

void WakeAll(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

}  // namespace

// A new file is all zeros, which is the initial state.
struct HostMemory::Header {
  // Counts the members' arrivals over all barriers. It may wrap around.
  std::atomic<uint32_t> arrivals;
  std::atomic<bool> interrupted;
  // The core on which each member ran at its last barrier.
  alignas(64) std::array<std::atomic<int>, 1024> cores;
};

size_t HostMemory::BytesFor(int members) { return kHeaderBytes + ((members + 1) * kAreaBytes); }

HostMemory::HostMemory(HostShare share)
    : rank_(share.rank), size_(share.size), liveness_sockets_(std::move(share.liveness_sockets)) {
  void* memory =
      mmap(nullptr, BytesFor(size_), PROT_READ | PROT_WRITE, MAP_SHARED, share.file.get(), 0);
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot map the shared memory");
  }
  // Otherwise a data loader's forked process would keep the memory long after this generation.
  madvise(memory, BytesFor(size_), MADV_DONTFORK);
  header_ = static_cast<Header*>(memory);
}

HostMemory::~HostMemory() {
  Interrupt();
  munmap(header_, BytesFor(size_));
}

std::byte* HostMemory::area(int index) const {
  return reinterpret_cast<std::byte*>(header_) + kHeaderBytes + (index * kAreaBytes);
}

bool HostMemory::HasCoreToItself() {
  static_assert(sizeof(Header) <= kHeaderBytes);
  if (size_ > std::ssize(header_->cores)) return false;
  const int core = sched_getcpu();
  if (header_->cores[rank_] != core) header_->cores[rank_] = core;
  return std::ranges::count_if(std::span(header_->cores).first(size_),
                               [&](int other) { return other == core; }) == 1;
}

void HostMemory::Barrier() {
  const bool may_spin = HasCoreToItself();
  arrivals_ += size_;
  if (++header_->arrivals == arrivals_) WakeAll(header_->arrivals);
  const auto sleep_from = std::chrono::steady_clock::now() + kSpin;
  const auto passed = [&](uint32_t seen) { return static_cast<int32_t>(seen - arrivals_) >= 0; };
  for (uint32_t seen = header_->arrivals; !passed(seen); seen = header_->arrivals) {
    // Yielding instead would give another program on this core a whole time slice at each barrier.
    if (may_spin && std::chrono::steady_clock::now() < sleep_from) continue;
    try {
      CheckMembers();
    } catch (const std::runtime_error&) {
      // The missing member may have arrived, finished and left, all since the count was read.
      if (!passed(header_->arrivals)) throw;
    }
    syscall(SYS_futex, &header_->arrivals, FUTEX_WAIT, seen, &kLivenessCheckInterval);
  }
}

void HostMemory::CheckMembers() const {
  std::vector<pollfd> watched;
  watched.reserve(liveness_sockets_.size());
  for (const Descriptor& socket : liveness_sockets_) watched.push_back({socket.get(), POLLIN});
  if (header_->interrupted || poll(watched.data(), watched.size(), 0) > 0) {
    throw std::runtime_error("a peer on this host has left the reduction");
  }
}

void HostMemory::Interrupt() {
  header_->interrupted = true;
  WakeAll(header_->arrivals);
}

}  // namespace lockstep::collective
