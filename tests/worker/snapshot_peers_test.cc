// These tests cover who can get a worker's shards, and what travels.

#include <memory>
#include <string>

#include "tests/support/matchers.h"
#include "worker/snapshots/peers.h"

namespace lockstep::snapshots {
namespace {

class SnapshotPeers : public testing::Test {
 protected:
  static constexpr int64_t kId = 7;

  static void Put(Shelf& shelf, const std::string& name, const std::string& bytes) {
    Part part = Part::Create(bytes.size(), {}).value();
    ASSERT_THAT(part.Append(bytes), test::IsOk());
    shelf.AddPart(kId, name, std::move(part));
  }

  void SetUp() override {
    v1::Shard shard;
    shard.mutable_snapshot()->set_id(kId);
    shard.add_parts("weights-1");
    shard.add_parts("rank-0");
    theirs_->AddShard(shard);
    Put(*theirs_, "weights-1", "theirs");
    Put(*theirs_, "rank-0", large_);
    server_->Offer("job", "the token", theirs_);
    request_.set_job("job");
    request_.set_token("the token");
    request_.mutable_shards()->mutable_snapshot()->set_id(kId);
    request_.mutable_shards()->add_ranks(0);
  }

  absl::Status Fetch(const v1::SnapshotPeer& peer) {
    grpc::ClientContext context;
    return FetchFromPeer(OpenPeerChannel(peer), context, request_, ours_);
  }

  const std::string large_ = std::string(3'000'000, 'x') + "end";
  const std::shared_ptr<Shelf> theirs_ = std::make_shared<Shelf>();
  Shelf ours_;
  const std::unique_ptr<PeerServer> server_ = PeerServer::Start("127.0.0.1").value();
  v1::FetchShardsRequest request_;
};

TEST_F(SnapshotPeers, Fetch_BringsOnlyThePartsThatAreMissing) {
  Put(ours_, "weights-1", "ours");
  ASSERT_THAT(Fetch(server_->peer()), test::IsOk());
  const Bundle bundle = ours_.Get(request_.shards()).value();
  EXPECT_TRUE(bundle.parts.at("rank-0")->Map()->bytes() == large_);
  EXPECT_EQ(bundle.parts.at("weights-1")->Map()->bytes(), "ours");
}

TEST_F(SnapshotPeers, WrongToken_GetsNothing) {
  request_.set_token("the tokem");
  EXPECT_TRUE(absl::IsUnauthenticated(Fetch(server_->peer())));
  EXPECT_TRUE(ours_.List().empty());
}

TEST_F(SnapshotPeers, AnotherWorkerAtTheAddress_IsNotTalkedTo) {
  v1::SnapshotPeer expected = PeerServer::Start("127.0.0.1").value()->peer();
  expected.set_address(server_->peer().address());
  EXPECT_TRUE(absl::IsUnavailable(Fetch(expected)));
  EXPECT_TRUE(ours_.List().empty());
}

}  // namespace
}  // namespace lockstep::snapshots
