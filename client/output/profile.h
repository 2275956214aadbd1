#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep::client {

// Where the time of some steps went, on each member.
//
// A member cannot tell waiting for its peers from reducing. But the last to arrive does not wait,
// so the shortest time that any member spends in a step's reduction is taken as everyone's reduce,
// and the rest as waiting. That needs no common clock.
struct Profile {
  enum Use : uint8_t { kData, kCompute, kWaiting, kReduce, kOptimizer, kOther };
  static constexpr auto kUses = std::to_array<std::string_view>(
      {"data", "compute", "waiting", "reduce", "optimizer", "other"});

  struct Slice {
    int64_t step;
    Use use;
    // More exact than the use, as in "forward".
    std::string_view name;
    // Unix seconds, and seconds.
    double start;
    double length;
  };

  struct Member {
    // In the order of kUses.
    std::array<double, kUses.size()> MillisecondsPerStep(int64_t steps) const;

    int rank;
    std::string node;
    std::vector<Slice> slices;
  };

  // Of the latest steps that all members have completed, and at most `most_steps` of them.
  static absl::StatusOr<Profile> Of(const v1::ProfileJobResponse& timelines, int most_steps);

  int64_t steps() const { return last_step - first_step + 1; }
  std::string Json() const;
  // In Chrome's trace event format.
  std::string Trace() const;

  int64_t first_step = 0;
  int64_t last_step = INT64_MAX;
  std::vector<Member> members;
};

}  // namespace lockstep::client
