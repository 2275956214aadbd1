#include "worker/replica/checkpoint_writer.h"

#include <iostream>
#include <utility>

#include <absl/algorithm/container.h>
#include <absl/time/clock.h>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "worker/collective/errors.h"
#include "worker/data/sampler.h"

namespace lockstep::engine {
namespace {

// When a step is due while the previous save is still under way, training waits this long for it.
// That keeps checkpoints on their steps in a job whose steps are faster than its disk. After that
// the save is put off.
constexpr absl::Duration kPatience = absl::Seconds(1);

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

// Calls `chore` with the job's store. It must own all else that it uses.
template <typename Chore>
auto RunWatched(checkpoint::Watchdog& watchdog, const v1::CheckpointOrders& orders,
                std::string_view action, Chore chore) {
  return watchdog.Run(
      absl::StrCat(action, " in ", orders.dir()), absl::Milliseconds(orders.stall_timeout_ms()),
      [dir = orders.dir(), chore = std::move(chore)](const checkpoint::Progress& progress) {
        return chore(checkpoint::Store(dir, progress));
      });
}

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

JobFingerprint WithFacts(JobFingerprint definition,
                         const google::protobuf::Map<std::string, std::string>& added,
                         int shuffle_version) {
  definition.insert(added.begin(), added.end());
  if (shuffle_version != kStoredShuffle) definition[kShuffleFact] = absl::StrCat(shuffle_version);
  return definition;
}

absl::Status FolderInUse(std::string_view dir, std::string_view user) {
  return absl::FailedPreconditionError(
      absl::StrCat(user, " is still using the checkpoint folder ", dir,
                   "; stop it, or give this job another name or checkpoint.dir"));
}

CheckpointWriter::CheckpointWriter(CoordinatorClient& control, JobFingerprint definition,
                                   std::function<Snapshot()> take_snapshot)
    : control_(control),
      definition_(std::move(definition)),
      take_snapshot_(std::move(take_snapshot)),
      thread_([this] { Run(); }) {}

CheckpointWriter::~CheckpointWriter() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void CheckpointWriter::Follow(const v1::TrainerOrders& orders) {
  const absl::MutexLock lock(mutex_);
  const bool became_owner = orders.has_checkpoints() && orders_.dir().empty();
  orders_ = orders.checkpoints();
  orders_changed_ =
      orders_changed_ || became_owner || !orders_.mark().empty() || !orders_.prune().empty();
}

void CheckpointWriter::AfterStep(const v1::Position& position) {
  const bool may_wait = !overdue_ && control_.connected();
  const auto has_lease = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !orders_.lease().empty() && orders_.lease() != used_lease_;
  };
  v1::CheckpointOrders orders;
  {
    const absl::MutexLock lock(mutex_);
    // Only the owner has an interval.
    const int64_t interval = orders_.every_steps();
    overdue_ = interval > 0 && (overdue_ || position.step() % interval == 0);
    if (!overdue_ || !mutex_.AwaitWithTimeout(absl::Condition(&has_lease),
                                              may_wait ? kPatience : absl::ZeroDuration())) {
      return;
    }
    orders = orders_;
  }
  Save(orders, position);
}

bool CheckpointWriter::CanSave(const v1::TrainerOrders& orders) const {
  const std::string& lease = orders.checkpoints().lease();
  return !lease.empty() && lease != used_lease_;
}

void CheckpointWriter::Save(const v1::CheckpointOrders& orders, const v1::Position& position) {
  used_lease_ = orders.lease();
  overdue_ = false;
  Write write{orders, position, take_snapshot_()};
  const absl::MutexLock lock(mutex_);
  write_ = std::move(write);
}

void CheckpointWriter::Run() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || orders_changed_ || write_;
  };
  while (true) {
    std::optional<Write> write;
    v1::CheckpointOrders orders;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      if (stopping_) return;
      write.swap(write_);
      orders = orders_;
      orders_changed_ = false;
    }
    TidyUp(orders);
    // The first call only notes what the folder holds, so it comes as early as it can.
    if (!rivals_) CheckForRival(orders).IgnoreError();
    if (write) Perform(*std::move(write));
  }
}

absl::Status CheckpointWriter::CheckForRival(const v1::CheckpointOrders& orders) {
  // Programs without a worker never resume, so several may share a folder.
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

void CheckpointWriter::Perform(Write write) {
  const v1::CheckpointOrders& orders = write.orders;
  const checkpoint::FolderName name{orders.run(), write.position.step(), orders.lease()};
  const checkpoint::Manifest manifest{
      .epoch = write.position.epoch(),
      .step = write.position.step(),
      .closed = write.position.closed(),
      .definition = WithFacts(definition_, orders.facts(), orders.shuffle_version()),
      .tags = write.snapshot.tags,
      .ties = write.snapshot.ties,
      .provenance = ProvenanceOf(orders)};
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
  control_.Update([&](v1::TrainerStatus& status) {
    v1::CheckpointStatus& done = *status.mutable_checkpoints();
    v1::CheckpointRef& written = *done.mutable_written();
    written.set_lease(name.lease);
    written.set_folder(name.ToString());
    *written.mutable_position() = write.position;
    written.set_weights_hash(weights_hash.value_or(""));
    written.mutable_tags()->Assign(manifest.tags.begin(), manifest.tags.end());
    done.set_write_error(ValidUtf8(weights_hash.status().message()));
    done.set_stalled(absl::IsDeadlineExceeded(weights_hash.status()));
  });
}

void CheckpointWriter::TidyUp(const v1::CheckpointOrders& orders) {
  // A folder that stays behind wastes room, but is no reason to hold up the job.
  const auto removes = [&](auto chore) {
    const absl::Status outcome =
        RunWatched(chores_, orders, "removing old checkpoints", std::move(chore));
    if (!outcome.ok()) std::cerr << "lockstep: " << outcome.message() << '\n';
    return outcome.ok();
  };
  const auto prune = [&] {
    while (!unpruned_.empty() &&
           removes([lease = unpruned_.back()](const checkpoint::Store& store) {
             return store.Prune(lease);
           })) {
      unpruned_.pop_back();
    }
  };
  if (!orders.mark().empty() && orders.mark() != tidied_.mark()) {
    const absl::Status outcome = RunWatched(
        chores_, orders, "marking " + orders.mark(),
        [folder = orders.mark()](const checkpoint::Store& store) { return store.Mark(folder); });
    tidied_.set_mark(orders.mark());
    // Before the report, as that may end the job.
    if (outcome.ok()) {
      removes([marked = *checkpoint::FolderName::Parse(orders.mark())](
                  const checkpoint::Store& store) { return store.Sweep(marked); });
      prune();
    }
    control_.Update([&](v1::TrainerStatus& status) {
      status.mutable_checkpoints()->set_marked(orders.mark());
      status.mutable_checkpoints()->set_mark_error(ValidUtf8(outcome.message()));
      status.mutable_checkpoints()->set_stalled(absl::IsDeadlineExceeded(outcome));
    });
  }
  if (!orders.prune().empty() && !absl::c_equal(orders.prune(), tidied_.prune())) {
    unpruned_.insert(unpruned_.end(), orders.prune().begin(), orders.prune().end());
    prune();
    *tidied_.mutable_prune() = orders.prune();
    control_.Update([&](v1::TrainerStatus& status) {
      *status.mutable_checkpoints()->mutable_pruned() = orders.prune();
    });
  }
}

}  // namespace lockstep::engine
