#include "worker/engine/saver.h"

#include <iostream>
#include <utility>

#include <absl/algorithm/container.h>
#include <absl/time/clock.h>

#include "worker/collective/errors.h"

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

}  // namespace

Facts WithFacts(Facts definition, const google::protobuf::Map<std::string, std::string>& added) {
  definition.insert(added.begin(), added.end());
  return definition;
}

Saver::Saver(Control& control, Facts definition, std::function<Snapshot()> take_snapshot)
    : control_(control),
      definition_(std::move(definition)),
      take_snapshot_(std::move(take_snapshot)),
      thread_([this] { Run(); }) {}

Saver::~Saver() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void Saver::Follow(const v1::TrainerOrders& orders) {
  const absl::MutexLock lock(mutex_);
  orders_ = orders.checkpoints();
  orders_changed_ = !orders_.mark().empty() || !orders_.prune().empty();
}

void Saver::AfterStep(const v1::Position& position) {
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

bool Saver::CanSave(const v1::TrainerOrders& orders) const {
  const std::string& lease = orders.checkpoints().lease();
  return !lease.empty() && lease != used_lease_;
}

void Saver::Save(const v1::CheckpointOrders& orders, const v1::Position& position) {
  used_lease_ = orders.lease();
  overdue_ = false;
  Write write{orders, position, take_snapshot_()};
  const absl::MutexLock lock(mutex_);
  write_ = std::move(write);
}

void Saver::Run() {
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
    if (write) Perform(*write);
  }
}

void Saver::Perform(const Write& write) {
  const checkpoint::FolderName name{write.orders.run(), write.position.step(),
                                    write.orders.lease()};
  checkpoint::Manifest manifest{.epoch = write.position.epoch(),
                                .step = write.position.step(),
                                .closed = write.position.closed(),
                                .definition = WithFacts(definition_, write.orders.facts()),
                                .tags = write.snapshot.tags,
                                .ties = write.snapshot.ties};
  absl::Status outcome = AwaitCopy(write.snapshot);
  if (outcome.ok()) {
    outcome = checkpoint::Store(write.orders.dir())
                  .Write(name, manifest, write.snapshot.parts, write.snapshot.extras);
  }
  control_.Update([&](v1::TrainerStatus& status) {
    v1::CheckpointRef& written = *status.mutable_checkpoints()->mutable_written();
    written.set_lease(name.lease);
    written.set_folder(name.ToString());
    *written.mutable_position() = write.position;
    written.set_weights_hash(checkpoint::WeightsHash(manifest));
    written.mutable_tags()->Assign(manifest.tags.begin(), manifest.tags.end());
    status.mutable_checkpoints()->set_write_error(ValidUtf8(outcome.message()));
  });
}

void Saver::TidyUp(const v1::CheckpointOrders& orders) {
  const checkpoint::Store store(orders.dir());
  // A folder that stays behind wastes room, but is no reason to hold up the job.
  const auto succeeds = [](const absl::Status& outcome) {
    if (!outcome.ok()) std::cerr << "lockstep: " << outcome.message() << '\n';
    return outcome.ok();
  };
  const auto prune = [&] {
    while (!unpruned_.empty() && succeeds(store.Prune(unpruned_.back()))) unpruned_.pop_back();
  };
  if (!orders.mark().empty() && orders.mark() != tidied_.mark()) {
    const absl::Status outcome = store.Mark(orders.mark());
    tidied_.set_mark(orders.mark());
    // Before the report, as that may end the job.
    if (outcome.ok()) {
      succeeds(store.Sweep(*checkpoint::FolderName::Parse(orders.mark())));
      prune();
    }
    control_.Update([&](v1::TrainerStatus& status) {
      status.mutable_checkpoints()->set_marked(orders.mark());
      status.mutable_checkpoints()->set_mark_error(ValidUtf8(outcome.message()));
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
