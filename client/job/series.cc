#include "client/job/series.h"

#include <cstdlib>
#include <string>

#include "checkpoint/claim.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/snapshot_folder.h"
#include "common/net/protocol.h"

namespace lockstep::client {

void AddArrayIndex(v1::JobSpec& spec) {
  if (!spec.snapshots()) return;
  for (const char* name : {"SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "SGE_TASK_ID",
                           "LSB_JOBINDEX", "AWS_BATCH_JOB_ARRAY_INDEX"}) {
    if (const char* index = std::getenv(name))
      spec.mutable_env()->try_emplace(name, ValidUtf8(index));
  }
}

absl::Status ClaimSeries(const v1::JobSpec& spec) {
  const std::string folder = SeriesFolder(spec.checkpoint().dir(), SnapshotSeries(spec));
  if (!spec.snapshots() || checkpoint::ClaimFolder(folder, RandomToken())) return absl::OkStatus();
  return BadInput("another run of the same command is keeping its snapshots in ", folder,
                  "; give this one its own with --set checkpoint.dir=FOLDER");
}

}  // namespace lockstep::client
