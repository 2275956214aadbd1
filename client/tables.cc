#include "client/tables.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "common/narration.h"

namespace lockstep::client {
namespace {

using Table = std::vector<std::vector<std::string>>;

// Counts code points, which is right for all but wide and combining ones.
size_t Width(const std::string& text) {
  return std::ranges::count_if(
      text, [](char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) != 0x80; });
}

std::string Align(const Table& table) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  std::string text;
  for (const auto& row : table) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppend(&line, row[i], std::string(widths[i] + 3 - Width(row[i]), ' '));
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string Steps(const v1::JobStatus& job) {
  return job.total_steps() > 0 ? absl::StrCat(job.step(), "/", job.total_steps())
                               : absl::StrCat(job.step());
}

std::string LossOf(const v1::JobStatus& job) {
  return job.has_loss() ? absl::StrFormat("%.4f", job.loss()) : "-";
}

}  // namespace

std::string FormatCluster(const v1::GetStatusResponse& status) {
  Table jobs{{"JOB", "NAME", "STATE", "STEP", "LOSS", "TRAINERS", "WAITING FOR"}};
  for (const v1::JobStatus& job : status.jobs()) {
    const auto members = std::ranges::count_if(job.trainers(), &v1::TrainerSummary::has_rank);
    jobs.push_back({job.id(), job.name(), StateName(job.state()), Steps(job), LossOf(job),
                    absl::StrCat(members), job.waiting_for()});
  }
  Table nodes{{"NODE", "STATE", "DEVICE", "SLOTS IN USE"}};
  for (const v1::NodeStatus& node : status.nodes()) {
    nodes.push_back({node.name(), node.state(), node.device(),
                     absl::StrCat(node.used_slots(), "/", node.slots())});
  }
  return absl::StrCat(status.jobs().empty() ? "No jobs.\n" : Align(jobs), "\n",
                      status.nodes().empty() ? "No workers.\n" : Align(nodes));
}

std::string FormatJob(const v1::JobStatus& job) {
  Table facts{{"Job:", job.id()},
              {"Name:", job.name()},
              {"State:", StateName(job.state())},
              {"Step:", Steps(job)},
              {"Epoch:", absl::StrCat(job.epoch())},
              {"Loss:", LossOf(job)},
              {"Generation:", absl::StrCat(job.generation())}};
  if (job.has_goodput()) {
    facts.push_back({"Goodput:", absl::StrFormat("%.1f%%", 100 * job.goodput())});
  }
  if (!job.waiting_for().empty()) facts.push_back({"Waiting for:", job.waiting_for()});
  if (job.has_checkpoint()) facts.push_back({"Checkpoint:", job.checkpoint()});
  if (job.has_error()) facts.push_back({"Error:", job.error()});
  const v1::Failure& failure = job.last_failure();
  if (!job.error().starts_with(failure.cause()))
    facts.push_back({"Last failure:", failure.cause()});
  std::string text = Align(facts);
  if (failure.has_traceback()) absl::StrAppend(&text, "\n", failure.traceback(), "\n");
  if (job.trainers().empty()) return text;

  Table trainers{{"RANK", "NODE", "SLOT", "PID", "MICRO-BATCHES", "ACTIVITY"}};
  for (const v1::TrainerSummary& trainer : job.trainers()) {
    trainers.push_back({trainer.has_rank() ? absl::StrCat(trainer.rank()) : "-", trainer.node(),
                        absl::StrCat(trainer.slot()),
                        trainer.pid() > 0 ? absl::StrCat(trainer.pid()) : "-",
                        trainer.has_micro_batches() ? absl::StrCat(trainer.micro_batches()) : "-",
                        trainer.activity()});
  }
  return absl::StrCat(text, "\n", Align(trainers));
}

std::string FormatProfile(const Profile& profile) {
  Table table{{"RANK", "NODE"}};
  for (const std::string_view use : Profile::kUses) table[0].push_back(absl::AsciiStrToUpper(use));
  table[0].emplace_back("STEP");
  for (const Profile::Member& member : profile.members) {
    auto& row = table.emplace_back(std::vector{absl::StrCat(member.rank), member.node});
    const auto times = member.MillisecondsPerStep(profile.steps());
    for (const double time : times) row.push_back(absl::StrFormat("%.2f", time));
    row.push_back(absl::StrFormat("%.2f", std::reduce(times.begin(), times.end())));
  }
  return absl::StrCat("Milliseconds per step, over steps ", profile.first_step, " to ",
                      profile.last_step, ":\n\n", Align(table));
}

}  // namespace lockstep::client
