#include "worker/replica/checkpoint_writer.h"

#include <iostream>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/status.h"
#include "common/job/fingerprint.h"
#include "common/net/protocol.h"
#include "worker/collective/errors.h"
#include "worker/replica/checkpoint_identity.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {
namespace {

absl::Status AwaitCopy(const Snapshot& snapshot) {
  try {
    // A blocking wait would spin on a core that the trainer needs.
    while (snapshot.copied != nullptr && !snapshot.copied->query()) {
      absl::SleepFor(absl::Milliseconds(1));
    }
  } catch (const c10::Error& error) {
    return absl::InternalError("cannot copy the state from the GPU: " + collective::Summary(error));
  }
  return absl::OkStatus();
}

// Calls `chore` with the job's store. The chore must own all else that it uses, as it is left
// behind if it hangs.
template <typename Chore>
auto RunWatched(checkpoint::StorageWatchdog& watchdog, const v1::CheckpointOrders& orders,
                std::string_view action, Chore chore) {
  return watchdog.Run(
      absl::StrCat(action, " in ", orders.dir()), absl::Milliseconds(orders.stall_timeout_ms()),
      [dir = orders.dir(), chore = std::move(chore)](const checkpoint::Progress& progress) {
        return chore(checkpoint::Store(dir, progress));
      });
}

// The folder that the orders name, on the real storage.
class StoredFolder final : public CheckpointFolder {
 public:
  StoredFolder(checkpoint::StorageWatchdog& watchdog, const v1::CheckpointOrders& orders)
      : watchdog_(watchdog), orders_(orders) {}

  absl::Status Mark(const std::string& name) override {
    return RunWatched(watchdog_, orders_, "marking " + name,
                      [name](const checkpoint::Store& store) { return store.Mark(name); });
  }

  void Sweep(const std::string& marked) override {
    Remove([name = *checkpoint::FolderName::Parse(marked)](const checkpoint::Store& store) {
      return store.Sweep(name);
    });
  }

  bool Prune(const LeaseId& lease) override {
    return Remove([lease](const checkpoint::Store& store) { return store.Prune(lease.str()); });
  }

 private:
  bool Remove(std::function<absl::Status(const checkpoint::Store&)> chore) {
    const absl::Status outcome =
        RunWatched(watchdog_, orders_, "removing old checkpoints", std::move(chore));
    if (!outcome.ok()) std::cerr << "lockstep: " << outcome.message() << '\n';
    return outcome.ok();
  }

  checkpoint::StorageWatchdog& watchdog_;
  const v1::CheckpointOrders& orders_;
};

std::optional<checkpoint::Provenance> ProvenanceOf(const v1::CheckpointOrders& orders) {
  if (!orders.has_provenance()) return std::nullopt;
  const v1::Provenance& job = orders.provenance();
  return checkpoint::Provenance{.start_time = job.start_time(),
                                .save_time = UnixSeconds(absl::Now()),
                                .total_steps = job.total_steps(),
                                .env_hash = job.env_hash(),
                                .init_from = job.init_from()};
}

}  // namespace

CheckpointWriter::CheckpointWriter(Reporter& reporter, JobFingerprint fingerprint)
    : fingerprint_(std::move(fingerprint)), protocol_(reporter), thread_([this] { Run(); }) {}

CheckpointWriter::~CheckpointWriter() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void CheckpointWriter::OnOrders(const v1::TrainerOrders& orders) {
  const absl::MutexLock lock(mutex_);
  const bool became_owner = orders.has_checkpoints() && orders_.dir().empty();
  orders_ = orders.checkpoints();
  orders_changed_ =
      orders_changed_ || became_owner || !orders_.mark().empty() || !orders_.prune().empty();
}

void CheckpointWriter::Write(const v1::CheckpointOrders& orders, const v1::Position& position,
                             Snapshot snapshot) {
  const absl::MutexLock lock(mutex_);
  write_ = {orders, position, std::move(snapshot)};
}

void CheckpointWriter::Run() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || orders_changed_ || write_;
  };
  while (true) {
    std::optional<PendingWrite> write;
    v1::CheckpointOrders orders;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      if (stopping_) return;
      write.swap(write_);
      orders = orders_;
      orders_changed_ = false;
    }
    StoredFolder folder(chores_, orders);
    protocol_.MarkAndPrune(orders, folder);
    // The first call only notes what the folder holds, so it comes as early as it can.
    if (!rivals_) CheckForRival(orders).IgnoreError();
    if (write) Perform(*std::move(write));
  }
}

absl::Status CheckpointWriter::CheckForRival(const v1::CheckpointOrders& orders) {
  // Programs without a worker each begin a run of their own, so several may share a folder.
  if (!HasWorker() || !orders.has_provenance()) return absl::OkStatus();
  if (!rivals_) {
    ASSIGN_OR_RETURN(rivals_, RunWatched(chores_, orders, "listing the checkpoints",
                                         &checkpoint::RivalWatch::Begin));
    return absl::OkStatus();
  }
  const auto find = [watch = *rivals_, own = orders.provenance()](const checkpoint::Store& store) {
    return watch.Find(store, own.job(), own.start_time());
  };
  ASSIGN_OR_RETURN(const std::optional<checkpoint::FolderName> rival,
                   RunWatched(chores_, orders, "listing the checkpoints", find));
  if (!rival) return absl::OkStatus();
  const absl::Status error =
      FolderInUse(orders.dir(), "job " + rival->lease.substr(0, rival->lease.rfind('.')));
  ReportFailure({.message = std::string(error.message()), .permanent = true});
  return error;
}

void CheckpointWriter::Perform(PendingWrite write) {
  const v1::CheckpointOrders& orders = write.orders;
  const checkpoint::FolderName name{orders.run(), write.position.step(), orders.lease()};
  const checkpoint::Manifest manifest{
      .epoch = write.position.epoch(),
      .step = write.position.step(),
      .closed = write.position.closed(),
      .definition = CheckpointFingerprint(fingerprint_, orders.facts(), orders.shuffle_version()),
      .tags = write.snapshot.tags,
      .ties = write.snapshot.ties,
      .provenance = ProvenanceOf(orders),
      .origin = orders.origin(),
      .changes = orders.changes()};
  auto save = [name, manifest, snapshot = std::move(write.snapshot)](
                  const checkpoint::Store& store) -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(AwaitCopy(snapshot));
    checkpoint::Manifest filled = manifest;
    RETURN_IF_ERROR(store.Write(name, filled, snapshot.parts, snapshot.extras));
    return checkpoint::WeightsHash(filled);
  };
  const absl::Status alone = CheckForRival(orders);
  const absl::StatusOr<std::string> weights_hash =
      alone.ok() ? RunWatched(writes_, orders, "writing " + name.ToString(), std::move(save))
                 : alone;
  v1::CheckpointRef written;
  written.set_lease(name.lease);
  written.set_folder(name.ToString());
  *written.mutable_position() = write.position;
  written.set_weights_hash(weights_hash.value_or(""));
  written.mutable_tags()->Assign(manifest.tags.begin(), manifest.tags.end());
  protocol_.OnWritten(written, weights_hash.status());
}

}  // namespace lockstep::engine
