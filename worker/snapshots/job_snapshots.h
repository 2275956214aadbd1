#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include <absl/time/time.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include "worker/snapshots/archive.h"
#include "worker/snapshots/background_task.h"
#include "worker/snapshots/shelf.h"

namespace lockstep::snapshots {

// JobSnapshots carries out the coordinator's orders for one job's shards: it fetches, stores, drops
// and erases them. No method blocks. The class is not thread-safe.
class JobSnapshots {
 public:
  // The eventfd `wake` becomes readable when Service() has something to do.
  explicit JobSnapshots(const std::shared_ptr<const Descriptor>& wake)
      : storage_task_(wake), peer_task_(wake) {}
  JobSnapshots(const JobSnapshots&) = delete;
  JobSnapshots& operator=(const JobSnapshots&) = delete;
  ~JobSnapshots();

  const v1::SnapshotOrders& orders() const { return orders_; }
  // `node` is this worker's name in warnings.
  void SetOrders(const v1::SnapshotOrders& orders, const std::string& node);
  const std::shared_ptr<Shelf>& shelf() const { return shelf_; }
  // Takes over the shards of an earlier job of the same series.
  void Inherit(JobSnapshots& earlier) { shelf_.swap(earlier.shelf_); }

  void Service(absl::Time now);
  // Returns the job's report, but for its `peer` and `scripts`.
  v1::SnapshotReport Report() const;

 private:
  Archive archive() const;
  // Returns the first fetch from a peer, or from the storage, that is still to be done.
  const v1::Fetch* NextFetch(bool from_peer) const;
  void StartStorageWork();
  void StartListing();
  void StartReading(const v1::Shards& shards);
  void StartWriting(const v1::Shards& shards, Bundle bundle);
  void StartErasing(int64_t snapshot);
  void StartPeerFetch(const v1::Fetch& fetch);
  void Warn(const std::string& what, const absl::Status& cause);

  v1::SnapshotOrders orders_;
  std::string node_;
  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
  // This has the fields of the report that follow from the tasks' results.
  v1::SnapshotReport report_;
  std::map<int64_t, v1::Shards> stored_;
  std::set<int64_t> damaged_;

  BackgroundTask storage_task_;
  absl::Time storage_retry_at_ = absl::InfinitePast();
  absl::Time unavailable_since_ = absl::InfiniteFuture();

  BackgroundTask peer_task_;
  absl::Time peer_retry_at_ = absl::InfinitePast();
  // A fetch from a peer has last failed for the snapshot with this id.
  int64_t peer_failed_once_ = 0;
  v1::Fetch peer_fetch_;
  std::shared_ptr<grpc::ClientContext> peer_call_;
  // This leads to the source of `peer_fetch_`, which is the same neighbour each time as a rule.
  std::shared_ptr<grpc::Channel> peer_channel_;
};

}  // namespace lockstep::snapshots
