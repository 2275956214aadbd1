#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tests/nccl/stand_in.h"

// The memory that the ranks of one of the stand-in's communicators share. It begins as zeros.
namespace lockstep::test::stand_in {

// A queue of bytes from one rank to another. Each call moves what it can, and returns how much.
class Pipe {
 public:
  size_t Write(const char* bytes, size_t count) {
    const size_t at = written_ % kSize;
    count = std::min({count, kSize - (written_ - read_), kSize - at});
    std::memcpy(&ring_[at], bytes, count);
    written_ += count;
    return count;
  }

  size_t Read(char* bytes, size_t count) {
    const size_t at = read_ % kSize;
    count = std::min({count, written_ - read_, kSize - at});
    std::memcpy(bytes, &ring_[at], count);
    read_ += count;
    return count;
  }

  // These tell whether each end has begun to connect.
  std::atomic<bool> has_sender;
  std::atomic<bool> has_receiver;

 private:
  static constexpr size_t kSize = 1 << 20;

  std::atomic<size_t> written_;
  std::atomic<size_t> read_;
  std::array<char, kSize> ring_;
};

struct Fabric {
  std::atomic<int> ranks_connected;
  // True once some rank has aborted a kernel.
  std::atomic<bool> poisoned;
  // The pipes are indexed by sender and then by receiver.
  std::array<std::array<Pipe, kMaxRanks>, kMaxRanks> pipes;
};

}  // namespace lockstep::test::stand_in
