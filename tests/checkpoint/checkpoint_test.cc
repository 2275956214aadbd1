// These tests cover the contract of Storage and Store. They run on a local folder, or on the place
// that LOCKSTEP_TEST_STORAGE names, which tests/system/storage/test_object_storage.py points at an
// S3 server.

#include <cstdlib>

#include <absl/strings/str_replace.h>

#include "checkpoint/store.h"
#include "common/net/protocol.h"
#include "tests/support/matchers.h"

namespace lockstep::checkpoint {
namespace {

using test::FailsWith;
using test::IsOk;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::UnorderedElementsAre;

class CheckpointStore : public testing::Test {
 protected:
  std::string Save(int64_t step, const std::string& lease, bool marked = true, int64_t run = 1) {
    const FolderName name{run, step, lease};
    Manifest manifest{.step = step, .definition = {{"seed", "7"}}};
    const Parts parts{{"model", {{"w", "I16", {2, 2}, "abcdefgh"}, {"none", "F32", {0}, ""}}},
                      {"optimizer", {}}};
    EXPECT_THAT(store_.Write(name, manifest, parts), IsOk());
    if (marked) {
      EXPECT_THAT(store_.Mark(name.ToString()), IsOk());
    }
    return store_.PathOf(name);
  }

  void Put(const std::string& file, std::string_view bytes) {
    ASSERT_THAT(storage_.Write(file, {{bytes}}), IsOk());
  }
  void Edit(const std::string& file, std::string_view from, std::string_view to) {
    Put(file, absl::StrReplaceAll(storage_.Read(file).value().bytes, {{from, to}}));
  }
  std::vector<std::string> Folders() { return storage_.Folders(root_).value(); }

  test::TemporaryFolder folder_;
  const char* chosen_ = std::getenv("LOCKSTEP_TEST_STORAGE");
  const std::string root_ =
      Within(chosen_ == nullptr ? folder_.path().c_str() : chosen_, "é +&%20/" + RandomToken());
  const Storage& storage_ = *StorageOf(root_).value();
  Store store_{root_};
};

TEST_F(CheckpointStore, Storage_File_ComesBackAsWrittenAtAnySize) {
  std::string large((32U << 20U) + 12345, 0);
  for (size_t i = 0; i < large.size(); ++i) large[i] = static_cast<char>(i % 251);
  for (const size_t size : {size_t{0}, size_t{1}, large.size(), size_t{3}}) {
    const std::string_view bytes(large.data(), size);
    ASSERT_THAT(storage_.Write(root_ + "/a/file",
                               {{bytes.substr(0, size / 3), "", bytes.substr(size / 3)}}),
                IsOk());
    EXPECT_TRUE(storage_.Read(root_ + "/a/file").value().bytes == bytes) << size;
  }
}

TEST_F(CheckpointStore, Storage_WhatIsMissing_IsNoFailure) {
  EXPECT_TRUE(absl::IsNotFound(storage_.Read(root_ + "/file").status()));
  EXPECT_FALSE(storage_.Exists(root_ + "/file").value());
  EXPECT_THAT(storage_.Remove(root_ + "/file"), IsOk());
  EXPECT_THAT(storage_.RemoveFolder(root_ + "/folder"), IsOk());
  ASSERT_THAT(store_.Prepare(), IsOk());
  EXPECT_THAT(Folders(), ElementsAre());
}

TEST_F(CheckpointStore, Storage_RemoveFolder_SparesNamesThatBeginAlike) {
  for (const char* file : {"/a/1", "/a/deep/2", "/ab/3", "/file"}) Put(root_ + file, "x");
  EXPECT_THAT(Folders(), UnorderedElementsAre("a", "ab"));
  ASSERT_THAT(storage_.RemoveFolder(root_ + "/a"), IsOk());
  EXPECT_FALSE(storage_.Exists(root_ + "/a/deep/2").value());
  EXPECT_TRUE(storage_.Exists(root_ + "/ab/3").value());
}

TEST_F(CheckpointStore, Mark_NameThatLeadsElsewhereOrNowhere_IsRefused) {
  EXPECT_THAT(store_.Mark("../other"), FailsWith("not the name of a checkpoint"));
  EXPECT_THAT(store_.Mark("run1-step00000001-a/../../b"),
              FailsWith("not the name of a checkpoint"));
  EXPECT_THAT(store_.Mark("run1-step00000001-a"), FailsWith("not there"));
}

TEST_F(CheckpointStore, Sweep_RemovesWhatDeadWritersLeft_AndNothingThatMayCount) {
  const std::string dead = Save(10, "dead", /*marked=*/false);
  const std::vector kept{Save(5, "old"), Save(20, "new"), Save(30, "writing", false),
                         Save(10, "other", false, /*run=*/2)};
  ASSERT_THAT(store_.Sweep({1, 20, "new"}), IsOk());
  EXPECT_FALSE(storage_.Exists(dead + "/manifest.json").value());
  for (const std::string& folder : kept) EXPECT_THAT(Read(folder), IsOk());
}

TEST_F(CheckpointStore, ReadNewest_IgnoresUnmarkedFoldersAndOtherRuns) {
  Save(10, "a");
  Save(20, "b");
  Save(30, "c", /*marked=*/false);
  Save(40, "d", /*marked=*/true, /*run=*/2);
  const auto newest = store_.ReadNewest(1);
  ASSERT_THAT(newest, IsOk());
  EXPECT_EQ(newest->checkpoint.manifest.step, 20);
  EXPECT_EQ(newest->checkpoint.manifest.definition.at("seed"), "7");
  EXPECT_EQ(newest->history.size(), 2);
  const TensorView& tensor = newest->checkpoint.parts.at("model").at(0);
  EXPECT_EQ(tensor.bytes, "abcdefgh");
  EXPECT_THAT(tensor.shape, ElementsAre(2, 2));
}

TEST_F(CheckpointStore, ReadNewest_NewerOnesDamaged_FallsBackWithWarnings) {
  Save(10, "a");
  Edit(Save(20, "b") + "/model.safetensors", "abcd", "abXd");
  Edit(Save(30, "c") + "/manifest.json", "\"step\": 30", "\"step\": 31");
  ASSERT_THAT(storage_.Remove(Save(40, "d") + "/optimizer.safetensors"), IsOk());
  const auto newest = store_.ReadNewest(1);
  ASSERT_THAT(newest, IsOk());
  EXPECT_EQ(newest->checkpoint.manifest.step, 10);
  EXPECT_THAT(newest->warnings,
              ElementsAre(HasSubstr("optimizer.safetensors"), HasSubstr("manifest.json fails"),
                          HasSubstr("model.safetensors fails")));
}

TEST_F(CheckpointStore, ReadNewest_AllDamaged_IsNotMistakenForNone) {
  EXPECT_TRUE(absl::IsNotFound(store_.ReadNewest(1).status()));
  Put(Save(10, "a") + "/model.safetensors", "cut short");
  EXPECT_TRUE(absl::IsDataLoss(store_.ReadNewest(1).status()));
}

TEST_F(CheckpointStore, ReadNewest_NewerFormat_IsRefusedAndNotPassedOver) {
  Save(10, "a");
  Edit(Save(20, "b") + "/manifest.json", "\"format_version\": 1", "\"format_version\": 99");
  EXPECT_THAT(store_.ReadNewest(1), FailsWith("format version 99"));
}

TEST_F(CheckpointStore, Prune_RemovesThatLeaseAlone) {
  const auto kept = Save(10, "job.11");
  const auto pruned = Save(20, "job.1");
  Put(root_ + "/notes-on-job.1/text", "x");
  ASSERT_THAT(store_.Prune("job.1"), IsOk());
  EXPECT_FALSE(storage_.Exists(pruned + "/model.safetensors").value());
  EXPECT_THAT(Read(kept), IsOk());
  EXPECT_TRUE(storage_.Exists(root_ + "/notes-on-job.1/text").value());
}

TEST(Safetensors, EveryTruncation_IsAnError) {
  const std::vector<TensorView> tensors{{"a", "F32", {2}, "12345678"}, {"b", "U8", {}, "9"}};
  const std::string file = EncodeHeader(tensors) + "123456789";
  ASSERT_THAT(DecodeFile(file), IsOk());
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(DecodeFile(file.substr(0, size)), Not(IsOk()));
  }
}

TEST(Safetensors, ShapeThatDoesNotFitItsOffsets_IsAnError) {
  const std::string header = EncodeHeader(std::vector<TensorView>{{"a", "F32", {2}}});
  EXPECT_THAT(DecodeFile(absl::StrReplaceAll(header, {{"[2]", "[3]"}}) + "12345678"),
              FailsWith("offsets"));
  EXPECT_THAT(ByteSize("F32", std::vector<int64_t>{INT64_MAX, 4}), Not(IsOk()));
}

}  // namespace
}  // namespace lockstep::checkpoint
