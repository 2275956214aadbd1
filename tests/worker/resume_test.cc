// Which checkpoint a job takes up, and what it makes of it.

#include <ATen/ops/zeros.h>

#include "common/job/fingerprint.h"
#include "tests/support/matchers.h"
#include "worker/data/sampler.h"
#include "worker/replica/checkpoint_identity.h"
#include "worker/replica/checkpoint_writer.h"
#include "worker/replica/restore.h"
#include "worker/state/ties.h"

namespace lockstep::engine {
namespace {

using test::FailsWith;
using testing::ElementsAre;
using testing::HasSubstr;

class Resuming : public testing::Test {
 protected:
  Resuming() {
    order_.set_dir(folder_.path());
    order_.mutable_provenance()->set_job("own");
    (*order_.mutable_facts())["command"] = "[/new/bin/python3, train.py]";
  }

  checkpoint::FolderName Save(const std::string& lease, checkpoint::Manifest manifest,
                              bool marked = true) {
    checkpoint::FolderName name{1, manifest.step, lease};
    manifest.definition.insert(job_.begin(), job_.end());
    manifest.definition.emplace("command", "[python, train.py]");
    CHECK_OK(store_.Write(name, manifest, {{checkpoint::kModelPart, {}}}));
    if (marked) CHECK_OK(store_.Mark(name.ToString()));
    return name;
  }

  void Commit(const checkpoint::FolderName& name) {
    order_.set_run(name.run);
    v1::CheckpointRef& committed = *order_.add_committed();
    committed.set_lease(name.lease);
    committed.set_folder(name.ToString());
    committed.mutable_position()->set_step(name.step);
  }

  absl::StatusOr<Restoration> Find(const JobPlan& plan = {}) {
    return CheckpointFinder().Find(order_, job_, plan);
  }

  const test::TemporaryFolder folder_;
  const checkpoint::Store store_{folder_.path()};
  const JobFingerprint job_{
      {"samples", "1000000000000"}, {"micro_batch", "1"}, {"reproducible", "false"}};
  v1::Restore order_;
};

TEST_F(Resuming, Shuffle_IsThatOfTheRunsBeginning_WhateverItsSize) {
  const auto version = [&] {
    return Find({.shuffle_version = kComputedShuffle}).value().report.shuffle_version();
  };
  EXPECT_EQ(version(), kComputedShuffle);
  order_.set_run(1);
  EXPECT_EQ(version(), kStoredShuffle);
  order_.clear_run();
  Save("old.1", {.step = 5});
  EXPECT_EQ(version(), kStoredShuffle);
  Save("new.1", {.step = 6, .definition = {{kShuffleEntry, "1"}}});
  EXPECT_EQ(version(), kComputedShuffle);
  Save("future.1", {.step = 7, .definition = {{kShuffleEntry, "2"}}});
  EXPECT_THAT(Find(), FailsWith("the shuffle's version is 1, not 2"));
}

TEST_F(Resuming, Shuffle_UnderACoordinatorThatCannotPassItOn_IsNeverComputed) {
  order_.clear_provenance();
  EXPECT_EQ(Find({.shuffle_version = kComputedShuffle}).value().report.shuffle_version(),
            kStoredShuffle);
  Save("new.1", {.step = 6, .definition = {{kShuffleEntry, "1"}}});
  EXPECT_THAT(Find(), FailsWith("upgrade it"));
}

TEST_F(Resuming, Origin_UnderACoordinatorThatCannotPassItOn_IsRefused) {
  checkpoint::Manifest manifest{.step = 6};
  EXPECT_THAT(checkpoint::EncodeManifest(manifest), HasSubstr("\"format_version\": 1"));
  manifest.origin.set_step(4);
  EXPECT_THAT(checkpoint::EncodeManifest(manifest), HasSubstr("\"format_version\": 2"));
  Save("new.1", manifest);
  EXPECT_THAT(Find(), FailsWith("cannot follow; upgrade it"));
  order_.set_allow_changes(false);
  EXPECT_EQ(Find().value().checkpoint->manifest.origin.step(), 4);
}

TEST_F(Resuming, AllowedChanges_AreMadeToAnotherJobsCheckpoint_AndNeverToTheJobsOwn) {
  order_.set_allow_changes(true);
  Save("earlier.1", {.step = 5, .definition = {{"samples", "7"}}});
  EXPECT_EQ(DescribeChanges(Find().value().report.changes()), "samples from 7 to 1000000000000");
  EXPECT_EQ(Find({.shuffle_version = kComputedShuffle}).value().report.shuffle_version(),
            kComputedShuffle);
  Save("own.1", {.step = 6});
  EXPECT_FALSE(Find().value().resumption.has_value());
}

TEST_F(Resuming, JobThatHasItsRun_PassesOverForeignCheckpoints) {
  Commit(Save("earlier.1", {.step = 5}));
  Save("owner.1", {.step = 9});
  EXPECT_EQ(Find().value().checkpoint->manifest.step, 5);
  Save("own.1", {.step = 7});
  EXPECT_THAT(Find().value().report.checkpoints(), testing::SizeIs(2));
  EXPECT_EQ(Find().value().checkpoint->manifest.step, 7);
}

TEST_F(Resuming, CommittedCheckpoint_ThatCannotBeMarkedOrIsGone_IsNotDroppedInSilence) {
  Commit(Save("own.1", {.step = 5}));
  const checkpoint::FolderName newest = Save("own.2", {.step = 9}, /*marked=*/false);
  Commit(newest);
  // No file can be created through this link.
  std::filesystem::create_symlink("absent/", store_.PathOf(newest) + "/COMMITTED");
  EXPECT_THAT(Find(), FailsWith("cannot mark the checkpoint " + newest.ToString()));
  std::filesystem::remove_all(store_.PathOf(newest));
  EXPECT_THAT(Find().value().report.warnings(), ElementsAre(HasSubstr("step 9 is no longer in")));
}

TEST_F(Resuming, FinishedJob_IsTheResultOfItsOwnArgumentsAndLengthOnly) {
  Save("old.1", {.step = 10, .closed = true, .provenance = {{.total_steps = 10}}});
  EXPECT_TRUE(Find({.total_steps = 10}).value().at_end);
  EXPECT_THAT(Find({.total_steps = 9}), FailsWith("this job ends at step 9"));
  order_.mutable_provenance()->set_init_from("/donor");
  EXPECT_THAT(Find({.total_steps = 10}), FailsWith("another init_from"));
  order_.mutable_provenance()->set_env_hash("other");
  EXPECT_THAT(Find({.total_steps = 10}), FailsWith("another env"));
  (*order_.mutable_facts())["command"] = "[python, train.py, 0.5]";
  EXPECT_THAT(Find({.total_steps = 10}), FailsWith("result of another command"));
  EXPECT_THAT(Find({.total_steps = 11}).value().report.warnings(),
              ElementsAre(HasSubstr("another command")));
}

TEST_F(Resuming, JobThatDiedAfterItsLastStep_IsFinishedOnlyUnderItsOwnArguments) {
  Save("old.1", {.step = 10});
  EXPECT_FALSE(Find({.total_steps = 10}).value().at_end);
  (*order_.mutable_facts())["command"] = "[python, train.py, 0.5]";
  EXPECT_THAT(Find({.total_steps = 10}), FailsWith("result of another command"));
}

TEST(Ties, InOneFlatStorage_OnlyEqualViewsAreTied_ToTheFirstName) {
  const at::Tensor flat = at::zeros({8});
  const StateDict tensors{{"z", flat.slice(0, 0, 4)},
                          {"a", flat.slice(0, 0, 4)},
                          {"next", flat.slice(0, 4)},
                          {"copy", at::zeros({4})}};
  EXPECT_EQ(FindTies({"z", "next", "copy", "a"}, tensors), (checkpoint::Ties{{"a", "z"}}));
}

}  // namespace
}  // namespace lockstep::engine
