#include "worker/daemon/output_reader.h"

#include <unistd.h>

#include <array>
#include <utility>

#include <absl/time/clock.h>

namespace lockstep::daemon {
namespace {

constexpr absl::Duration kTimeBetweenBars = absl::Seconds(5);
// An unfinished line is taken for a prompt once its process has printed nothing for this long.
constexpr absl::Duration kSilenceAfterPrompt = absl::Milliseconds(300);
constexpr size_t kBlockBytes = 1U << 16U;
// A pipe holds at most this many blocks. Reading no more keeps a descendant that has escaped the
// process group, and goes on writing, from holding up the worker.
constexpr int kBlocksPerPipe = 16;

}  // namespace

void OutputReader::ReadSome(Process& process, bool shows_prompts, Sink sink) {
  const Flush flush = shows_prompts ? Flush::kProgressBarsAndPrompts : Flush::kProgressBars;
  Read(process.out(), /*from_stderr=*/false, flush, sink);
  Read(process.err(), /*from_stderr=*/true, flush, sink);
}

void OutputReader::ReadRest(Process& process, Sink sink) {
  Read(process.out(), /*from_stderr=*/false, Flush::kEverything, sink);
  Read(process.err(), /*from_stderr=*/true, Flush::kEverything, sink);
}

void OutputReader::Read(Descriptor& pipe, bool from_stderr, Flush flush, Sink sink) {
  const auto pass_on = [&](std::string line) { sink(std::move(line), from_stderr); };
  const bool to_the_end = flush == Flush::kEverything;
  LineBuffer& lines = from_stderr ? stderr_ : stdout_;
  std::array<char, kBlockBytes> block;
  for (int reads = to_the_end ? kBlocksPerPipe : 1; reads > 0 && pipe.valid(); --reads) {
    const ssize_t count = read(pipe.get(), block.data(), block.size());
    if (count < 0) break;
    if (count == 0) pipe = {};
    last_output_at_ = absl::Now();
    const std::string_view bytes(block.data(), count);
    if (tap_) tap_(bytes, from_stderr);
    lines.Append(bytes, pass_on);
  }
  const bool show_bar = lines.redrawing() && absl::Now() > bar_shown_at_ + kTimeBetweenBars;
  if (show_bar) bar_shown_at_ = absl::Now();
  const bool show_prompt = flush == Flush::kProgressBarsAndPrompts && !lines.redrawing() &&
                           absl::Now() > last_output_at_ + kSilenceAfterPrompt;
  if (to_the_end || show_bar || show_prompt) lines.Flush(pass_on);
}

}  // namespace lockstep::daemon
