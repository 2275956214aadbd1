#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "lockstep/v1/job_service.pb.h"

// The analysis behind `lockstep profile`.
namespace lockstep::client {

// A profile says where the time of a range of steps went, on each member of a job.
//
// A member cannot tell waiting for its peers from reducing. But the last to arrive does not wait,
// so the shortest time that any member spends in a step's reduction is taken as everyone's reduce,
// and the rest as waiting. That needs no common clock.
struct Profile {
  enum Category : uint8_t { kData, kCompute, kWaiting, kReduce, kOptimizer, kOther };
  static constexpr auto kCategoryNames = std::to_array<std::string_view>(
      {"data", "compute", "waiting", "reduce", "optimizer", "other"});

  // A slice is a stretch of time that a member spent on one activity.
  struct Slice {
    int64_t step;
    Category category;
    // The name is more exact than the category, as in "forward".
    std::string_view name;
    // Both are in seconds, and `start` is a Unix time by the member's own clock.
    double start;
    double length;
  };

  struct Member {
    // Returns the mean time of each category over `steps` steps, indexed by Category.
    std::array<double, kCategoryNames.size()> MillisecondsPerStep(int64_t steps) const;

    int rank;
    std::string node;
    std::vector<Slice> slices;
  };

  // Profiles the latest steps that all members have completed, and at most `most_steps` of them.
  static absl::StatusOr<Profile> FromTimelines(const v1::ProfileJobResponse& timelines,
                                               int most_steps);

  int64_t steps() const { return last_step - first_step + 1; }
  std::string Json() const;
  // Returns the slices in Chrome's trace event format, which Perfetto opens.
  std::string Trace() const;

  int64_t first_step = 0;
  int64_t last_step = INT64_MAX;
  std::vector<Member> members;
};

}  // namespace lockstep::client
