// These tests cover the worker's parts that need no coordinator.

#include "common/os/process.h"
#include "tests/support/matchers.h"
#include "worker/daemon/line_buffer.h"
#include "worker/daemon/output_reader.h"
#include "worker/daemon/slots.h"
#include "worker/daemon/stderr_tail.h"

namespace lockstep::daemon {
namespace {

using test::FailsWith;
using test::IsOk;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

TEST(Slots, WholeCores_AreDividedAndPinned) {
  const auto slots = MakeSlots({.cores = {2, 3, 6, 7, 9}, .usable_cores = 5}, 2).value();
  EXPECT_THAT(slots[0].cores, ElementsAre(2, 3));
  EXPECT_THAT(slots[1].cores, ElementsAre(6, 7));
  EXPECT_EQ(slots[1].defaults.at("OMP_NUM_THREADS"), "2");
}

TEST(Slots, QuotaOrTooManySlots_ThreadsFitAndNothingIsPinned) {
  for (const int count : {2, 3}) {
    const auto slots =
        MakeSlots({.cores = {0, 1, 2, 3, 4, 5, 6, 7}, .usable_cores = 2}, count).value();
    EXPECT_THAT(slots[1].cores, IsEmpty());
    EXPECT_EQ(slots[1].defaults.at("OMP_NUM_THREADS"), "1");
  }
}

TEST(Slots, Gpus_EachSlotSeesItsOwnAlone) {
  const Devices devices{.gpus = {"3", "GPU-ab"}, .cores = {0, 1}, .usable_cores = 2};
  EXPECT_EQ(MakeSlots(devices, 2)->at(1).gpu, "GPU-ab");
  EXPECT_THAT(MakeSlots(devices, 3), FailsWith("2 are visible"));
}

TEST(LineBuffer, BytesInAnyPieces_GiveTheSameLines) {
  const std::string longest(LineBuffer::kLongestLine, 'x');
  const std::string text = "one\n\n" + longest + "\n" + longest + "yz\nrest";
  for (const size_t piece : {size_t{1}, size_t{4099}, text.size()}) {
    LineBuffer buffer;
    std::vector<std::string> lines;
    const auto keep = [&](std::string line) { lines.push_back(std::move(line)); };
    for (size_t at = 0; at < text.size(); at += piece) {
      buffer.Append(std::string_view(text).substr(at, piece), keep);
    }
    buffer.Flush(keep);
    EXPECT_THAT(lines, ElementsAre("one", "", SizeIs(longest.size()), SizeIs(longest.size()), "yz",
                                   "rest"));
  }
}

TEST(OutputReader, UnfinishedLine_IsHeldBackUntilTheProcessHasEnded) {
  auto process = Process::Start({.command = {"sh", "-c", "echo one; printf two; echo oops >&2"},
                                 .capture_stdout = true,
                                 .capture_stderr = true});
  ASSERT_THAT(process, IsOk());
  ASSERT_TRUE(process->Wait(absl::Seconds(60)));
  std::vector<std::string> lines;
  const auto keep = [&](const std::string& line, bool from_stderr) {
    lines.push_back((from_stderr ? "err " : "out ") + line);
  };
  OutputReader reader;
  reader.ReadSome(*process, /*shows_prompts=*/false, keep);
  EXPECT_THAT(lines, ElementsAre("out one", "err oops"));
  reader.ReadRest(*process, keep);
  EXPECT_THAT(lines, ElementsAre("out one", "err oops", "out two"));
}

TEST(StderrTail, Traceback_CountsOnlyShortlyBeforeTheEnd) {
  const absl::Time began = absl::FromUnixSeconds(100);
  StderrTail tail;
  for (const char* line :
       {"\r 50%|##  |[rank2]: Traceback (most recent call last):",
        "[rank2]:   File \"a.py\", line 1", "[rank2]: KeyError: 7", "Warning: not destroyed"}) {
    tail.AddLine(line, began);
  }
  v1::ProcessEnd soon;
  tail.Explain(soon, began + absl::Seconds(2));
  EXPECT_EQ(soon.last_words(), "KeyError: 7");
  EXPECT_EQ(soon.traceback(),
            "Traceback (most recent call last):\n  File \"a.py\", line 1\nKeyError: 7");
  EXPECT_EQ(soon.time(), 100);
  v1::ProcessEnd later;
  tail.Explain(later, began + absl::Hours(1));
  EXPECT_EQ(later.last_words(), "Warning: not destroyed");
  EXPECT_EQ(later.traceback(), "");
}

TEST(StderrTail, LockstepPrintsItsExitNotice_TheScriptsOwnMessageComesFirst) {
  const std::string notice = "lockstep: the loop was left without a final checkpoint";
  StderrTail tail;
  for (const std::string& line : {std::string("bad sample"), notice, std::string("uploading")}) {
    tail.AddLine(line, absl::UnixEpoch());
  }
  v1::ProcessEnd end;
  tail.Explain(end, absl::UnixEpoch());
  EXPECT_EQ(end.last_words(), notice);
  end.set_exit_code(1);
  tail.Explain(end, absl::UnixEpoch());
  EXPECT_EQ(end.last_words(), "bad sample");
}

}  // namespace
}  // namespace lockstep::daemon
