#include "worker/protocol/folder_protocol.h"

#include <algorithm>

#include "common/base/text.h"

namespace lockstep::engine {

void FolderProtocol::MarkAndPrune(const v1::CheckpointOrders& orders, CheckpointFolder& folder) {
  if (!orders.mark().empty() && orders.mark() != marked_) {
    const absl::Status outcome = folder.Mark(orders.mark());
    marked_ = orders.mark();
    // The clean-up comes before the report, since the report may end the job.
    if (outcome.ok()) {
      folder.Sweep(marked_);
      PruneBacklog(folder);
    }
    reporter_.Update([&](v1::TrainerStatus& status) {
      v1::CheckpointStatus& done = *status.mutable_checkpoints();
      done.set_marked(marked_);
      done.set_mark_error(ValidUtf8(outcome.message()));
      done.set_stalled(absl::IsDeadlineExceeded(outcome));
    });
  }
  if (!orders.prune().empty() && !std::ranges::equal(orders.prune(), pruned_)) {
    for (const std::string& lease : orders.prune()) backlog_.emplace_back(lease);
    PruneBacklog(folder);
    pruned_ = orders.prune();
    reporter_.Update([&](v1::TrainerStatus& status) {
      *status.mutable_checkpoints()->mutable_pruned() = pruned_;
    });
  }
}

void FolderProtocol::OnWritten(const v1::CheckpointRef& written, const absl::Status& outcome) {
  reporter_.Update([&](v1::TrainerStatus& status) {
    v1::CheckpointStatus& done = *status.mutable_checkpoints();
    *done.mutable_written() = written;
    done.set_write_error(ValidUtf8(outcome.message()));
    done.set_stalled(absl::IsDeadlineExceeded(outcome));
  });
}

void FolderProtocol::PruneBacklog(CheckpointFolder& folder) {
  while (!backlog_.empty() && folder.Prune(backlog_.back())) backlog_.pop_back();
}

}  // namespace lockstep::engine
