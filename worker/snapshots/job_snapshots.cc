#include "worker/snapshots/job_snapshots.h"

#include <algorithm>

#include <absl/algorithm/container.h>
#include <absl/log/log.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/base/messages.h"
#include "common/base/text.h"
#include "common/job/snapshot_folder.h"
#include "worker/snapshots/peers.h"

namespace lockstep::snapshots {
namespace {

constexpr absl::Duration kTimeBetweenTries = absl::Milliseconds(500);
// A write is tried again for this long while the storage cannot be reached.
constexpr absl::Duration kTimeToOutlast = absl::Seconds(30);
constexpr int kWarningsReported = 4;
constexpr size_t kLongestWarning = 1000;

}  // namespace

JobSnapshots::~JobSnapshots() {
  if (peer_task_.busy()) peer_call_->TryCancel();
}

void JobSnapshots::SetOrders(const v1::SnapshotOrders& orders, const std::string& node) {
  orders_ = orders;
  node_ = node;
  for (const int64_t snapshot : orders_.drop()) shelf_->Drop(snapshot);
  // A frozen source would hold up a fetch for ever.
  const auto is_under_way = [&](const v1::Fetch& fetch) {
    return Same(fetch.source(), peer_fetch_.source()) &&
           fetch.shards().snapshot().id() == peer_fetch_.shards().snapshot().id();
  };
  if (peer_task_.busy() && std::ranges::none_of(orders_.fetches(), is_under_way))
    peer_call_->TryCancel();
}

Archive JobSnapshots::archive() const {
  return Archive(SeriesFolder(orders_.dir(), orders_.series()));
}

void JobSnapshots::Service(absl::Time now) {
  storage_task_.Finish();
  peer_task_.Finish();
  if (!storage_task_.busy() && now >= storage_retry_at_) StartStorageWork();
  if (peer_task_.busy() || now < peer_retry_at_) return;
  if (const v1::Fetch* fetch = NextFetch(/*from_peer=*/true)) StartPeerFetch(*fetch);
}

const v1::Fetch* JobSnapshots::NextFetch(bool from_peer) const {
  for (const v1::Fetch& fetch : orders_.fetches()) {
    if (fetch.has_source() == from_peer && !shelf_->Get(fetch.shards()).ok() &&
        (from_peer || !damaged_.contains(fetch.shards().snapshot().id()))) {
      return &fetch;
    }
  }
  return nullptr;
}

void JobSnapshots::StartStorageWork() {
  if (orders_.list() != 0 && orders_.list() != report_.listed()) return StartListing();
  if (const v1::Fetch* fetch = NextFetch(/*from_peer=*/false)) return StartReading(fetch->shards());
  for (const int64_t snapshot : orders_.erase()) {
    if (stored_.contains(snapshot)) return StartErasing(snapshot);
  }
  const v1::Shards& store = orders_.store();
  const int64_t snapshot = store.snapshot().id();
  const auto known = stored_.find(snapshot);
  if (store.ranks().empty() || report_.store_failed() == snapshot ||
      (known != stored_.end() && absl::c_linear_search(known->second.ranks(), store.ranks(0)))) {
    return;
  }
  if (absl::StatusOr<Bundle> bundle = shelf_->Get(store); bundle.ok())
    StartWriting(store, *std::move(bundle));
}

void JobSnapshots::StartListing() {
  storage_task_.Start([this, archive = archive(), number = orders_.list()] {
    return [this, number, list = archive.List()] {
      if (absl::IsUnavailable(list.status())) {
        Warn("cannot look for stored snapshots", list.status());
        storage_retry_at_ = absl::Now() + kTimeBetweenTries;
        return;
      }
      // Starting from the beginning would give up the snapshots that the folder may still have.
      report_.set_refusal(
          list.ok() ? ""
                    : Clipped(absl::StrCat("node ", node_, " cannot look for stored snapshots: ",
                                           list.status().message()),
                              kLongestWarning));
      stored_.clear();
      for (const v1::Shards& shards : list.value_or(std::vector<v1::Shards>())) {
        v1::Shards& entry = stored_[shards.snapshot().id()] = shards;
        if (damaged_.contains(shards.snapshot().id())) entry.clear_ranks();
      }
      report_.set_listed(number);
    };
  });
}

void JobSnapshots::StartReading(const v1::Shards& shards) {
  storage_task_.Start([this, archive = archive(), shards, shelf = shelf_] {
    return [this, snapshot = shards.snapshot(), status = archive.Read(shards, *shelf)] {
      report_.clear_fetch_failed();
      if (status.ok()) return;
      Warn(absl::StrCat("cannot read the snapshot of step ", snapshot.step()), status);
      if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) {
        report_.set_fetch_failed(snapshot.id());
        storage_retry_at_ = absl::Now() + kTimeBetweenTries;
        return;
      }
      damaged_.insert(snapshot.id());
      shelf_->Drop(snapshot.id());
      if (stored_.contains(snapshot.id())) stored_[snapshot.id()].clear_ranks();
    };
  });
}

void JobSnapshots::StartWriting(const v1::Shards& shards, Bundle bundle) {
  storage_task_.Start([this, archive = archive(), shards, bundle = std::move(bundle)] {
    return [this, shards, status = archive.Write(bundle)] {
      unavailable_since_ = absl::IsUnavailable(status) ? std::min(unavailable_since_, absl::Now())
                                                       : absl::InfiniteFuture();
      if (absl::IsUnavailable(status) && absl::Now() < unavailable_since_ + kTimeToOutlast) {
        storage_retry_at_ = absl::Now() + kTimeBetweenTries;
        return;
      }
      v1::Shards& entry = stored_[shards.snapshot().id()];
      *entry.mutable_snapshot() = shards.snapshot();
      if (status.ok()) {
        entry.mutable_ranks()->MergeFrom(shards.ranks());
        return absl::c_sort(*entry.mutable_ranks());
      }
      report_.set_store_failed(shards.snapshot().id());
      // The cause's file name differs each time, and would repeat the warning.
      const std::string_view cause = status.message();
      Warn(absl::StrCat("cannot store a snapshot in ", orders_.dir(), ", so the older ones stay"),
           {status.code(), cause.substr(std::min(cause.rfind(": ") + 2, cause.size()))});
    };
  });
}

void JobSnapshots::StartErasing(int64_t snapshot) {
  storage_task_.Start([this, archive = archive(), snapshot] {
    return [this, snapshot, status = archive.Erase(snapshot)] {
      stored_.erase(snapshot);
      // Another node that shares the folder may have been quicker.
      if (!status.ok() && !absl::IsNotFound(status)) Warn("cannot remove a snapshot", status);
    };
  });
}

void JobSnapshots::StartPeerFetch(const v1::Fetch& fetch) {
  if (peer_channel_ == nullptr || !Same(fetch.source(), peer_fetch_.source()))
    peer_channel_ = OpenPeerChannel(fetch.source());
  peer_fetch_ = fetch;
  peer_call_ = std::make_shared<grpc::ClientContext>();
  v1::FetchShardsRequest request;
  request.set_job(orders_.job());
  request.set_token(orders_.token());
  *request.mutable_shards() = fetch.shards();
  peer_task_.Start([this, channel = peer_channel_, call = peer_call_, request, shelf = shelf_] {
    return [this, status = FetchFromPeer(channel, *call, request, *shelf)] {
      if (status.ok() && report_.fetch_failed() == peer_fetch_.shards().snapshot().id())
        report_.clear_fetch_failed();
      if (status.ok() || absl::IsCancelled(status)) return;
      VLOG(1) << "job " << orders_.job() << ": fetching shards: " << status;
      peer_channel_.reset();
      peer_retry_at_ = absl::Now() + kTimeBetweenTries;
      // A source that has just died is no cause for a warning, as the next orders name another.
      const int64_t snapshot = peer_fetch_.shards().snapshot().id();
      if (std::exchange(peer_failed_once_, snapshot) != snapshot) return;
      report_.set_fetch_failed(snapshot);
      Warn("cannot fetch a snapshot from " + peer_fetch_.source().address(), status);
    };
  });
}

void JobSnapshots::Warn(const std::string& what, const absl::Status& cause) {
  const std::string text =
      Clipped(absl::StrCat("node ", node_, " ", what, ": ", cause.message()), kLongestWarning);
  auto& warnings = *report_.mutable_warnings();
  if (absl::c_linear_search(warnings, text)) return;
  report_.add_warnings(text);
  if (warnings.size() > kWarningsReported) warnings.DeleteSubrange(0, 1);
}

v1::SnapshotReport JobSnapshots::Report() const {
  v1::SnapshotReport report = report_;
  for (v1::Shards& shards : shelf_->List()) *report.add_held() = std::move(shards);
  for (const auto& [snapshot, shards] : stored_) *report.add_stored() = shards;
  report.set_busy(storage_task_.busy());
  return report;
}

}  // namespace lockstep::snapshots
