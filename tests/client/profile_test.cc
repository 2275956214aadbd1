#include "client/output/profile.h"

#include "tests/support/matchers.h"

namespace lockstep::client {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

// Adds a member whose steps take 20 ms each. It loads for 1 ms, computes for `compute` ms, and is
// in the reduction until 17 ms into the step. Its clock is ahead by `clock` seconds.
void AddMember(v1::ProfileJobResponse& timelines, double clock, int first, int last,
               double compute) {
  v1::MemberTimeline& member = *timelines.add_members();
  member.set_rank(timelines.members_size() - 1);
  for (int step = first; step <= last; ++step) {
    for (const auto& [activity, at] : {std::pair(v1::ACTIVITY_LOADING, 0.0),
                                       {v1::ACTIVITY_FORWARD, 1},
                                       {v1::ACTIVITY_BACKWARD, 2},
                                       {v1::ACTIVITY_REDUCING, 1 + compute},
                                       {v1::ACTIVITY_STEP_BODY, 17}}) {
      v1::Span& span = *member.mutable_timeline()->add_spans();
      span.set_step(step);
      span.set_activity(activity);
      span.set_start(clock + (((20 * step) + at) / 1000));
    }
  }
}

TEST(Profile, OneMemberIsLate_TheOtherWaitsWhateverTheirClocksSay) {
  v1::ProfileJobResponse timelines;
  AddMember(timelines, 0, 1, 9, 4);
  AddMember(timelines, 3600, 3, 10, 14);
  const auto profile = Profile::FromTimelines(timelines, 100);
  ASSERT_THAT(profile, test::IsOk());
  EXPECT_EQ(std::pair(profile->first_step, profile->last_step), std::pair(4L, 8L));
  EXPECT_THAT(profile->members[0].MillisecondsPerStep(5),
              Pointwise(DoubleNear(1e-6), {1, 4, 10, 2, 3, 0}));
  EXPECT_THAT(profile->members[1].MillisecondsPerStep(5),
              Pointwise(DoubleNear(1e-6), {1, 14, 0, 2, 3, 0}));
  EXPECT_EQ(Profile::FromTimelines(timelines, 2)->first_step, 7);
}

TEST(Profile, NoCommonStepOrNoAnswer_SaysSo) {
  v1::ProfileJobResponse timelines;
  AddMember(timelines, 0, 1, 2, 4);
  EXPECT_THAT(Profile::FromTimelines(timelines, 100), test::FailsWith("too few steps"));
  timelines.add_members()->set_node("b");
  EXPECT_THAT(Profile::FromTimelines(timelines, 100), test::FailsWith("on b did not answer"));
}

}  // namespace
}  // namespace lockstep::client
