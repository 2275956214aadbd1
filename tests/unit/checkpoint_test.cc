#include <filesystem>

#include <absl/strings/str_replace.h>

#include "checkpoint/store.h"
#include "tests/support/matchers.h"

namespace lockstep::checkpoint {
namespace {

using test::FailsWith;
using test::IsOk;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class CheckpointStore : public testing::Test {
 protected:
  std::filesystem::path Save(int64_t step, const std::string& lease, bool marked = true,
                             int64_t run = 1) {
    const FolderName name{run, step, lease};
    Manifest manifest{.step = step, .definition = {{"seed", "7"}}};
    const Parts parts{{"model", {{"w", "I16", {2, 2}, "abcdefgh"}, {"none", "F32", {0}, ""}}},
                      {"optimizer", {}}};
    EXPECT_THAT(store_.Write(name, manifest, parts), IsOk());
    if (marked) {
      EXPECT_THAT(store_.Mark(name.ToString()), IsOk());
    }
    return folder_.path() / name.ToString();
  }

  static void Edit(const std::filesystem::path& file, std::string_view from, std::string_view to) {
    ASSERT_THAT(WriteFile(file, absl::StrReplaceAll(*ReadFile(file), {{from, to}})), IsOk());
  }

  test::TemporaryFolder folder_;
  Store store_{folder_.path()};
};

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
  Edit(Save(20, "b") / "model.safetensors", "abcd", "abXd");
  Edit(Save(30, "c") / "manifest.json", "\"step\": 30", "\"step\": 31");
  std::filesystem::remove(Save(40, "d") / "optimizer.safetensors");
  const auto newest = store_.ReadNewest(1);
  ASSERT_THAT(newest, IsOk());
  EXPECT_EQ(newest->checkpoint.manifest.step, 10);
  EXPECT_THAT(newest->warnings,
              ElementsAre(HasSubstr("optimizer.safetensors"), HasSubstr("manifest.json fails"),
                          HasSubstr("model.safetensors fails")));
}

TEST_F(CheckpointStore, ReadNewest_AllDamaged_IsNotMistakenForNone) {
  EXPECT_TRUE(absl::IsNotFound(store_.ReadNewest(1).status()));
  std::filesystem::resize_file(Save(10, "a") / "model.safetensors", 9);
  EXPECT_TRUE(absl::IsDataLoss(store_.ReadNewest(1).status()));
}

TEST_F(CheckpointStore, ReadNewest_NewerFormat_IsRefusedAndNotPassedOver) {
  Save(10, "a");
  Edit(Save(20, "b") / "manifest.json", "\"format_version\": 1", "\"format_version\": 99");
  EXPECT_THAT(store_.ReadNewest(1), FailsWith("format version 99"));
}

TEST_F(CheckpointStore, Prune_RemovesThatLeaseAlone) {
  const auto kept = Save(10, "job.11");
  const auto pruned = Save(20, "job.1");
  const auto foreign = folder_.path() / "notes-on-job.1";
  std::filesystem::create_directory(foreign);
  ASSERT_THAT(store_.Prune("job.1"), IsOk());
  EXPECT_FALSE(exists(pruned));
  EXPECT_TRUE(exists(kept));
  EXPECT_TRUE(exists(foreign));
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
