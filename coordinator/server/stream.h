#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <absl/synchronization/mutex.h>
#include <grpcpp/support/server_callback.h>

#include "common/net/rpc.h"

namespace lockstep::coordinator {

// A StreamHandle is the event loop's end of the stream of one worker or trainer. It is shared and
// thread-safe, and its methods do nothing once the peer has gone.
template <typename Response>
class StreamHandle {
 public:
  virtual ~StreamHandle() = default;
  // A response that is still waiting to be written is replaced, so a slow peer costs no memory.
  virtual void Send(Response response) = 0;
  virtual void Close(const absl::Status& status) = 0;
  // Says that so many of the peer's requests have been dealt with. Only a few are read ahead, and
  // beyond those gRPC's flow control holds the peer back.
  virtual void Release(int requests) = 0;
};

// A Stream is gRPC's reactor for the server's end of a two-way stream. It keeps itself alive until
// gRPC is done with it. It is thread-safe.
template <typename Request, typename Response>
class Stream final : public grpc::ServerBidiReactor<Request, Response>,
                     public StreamHandle<Response> {
 public:
  // The handler runs on a gRPC thread for each request, and at the stream's end without one.
  using Handler =
      std::function<void(std::shared_ptr<StreamHandle<Response>>, std::optional<Request>)>;

  static Stream* Open(Handler handler) {
    constexpr int kReadAhead = 3;
    auto stream = std::make_shared<Stream>(std::move(handler));
    stream->self_ = stream;
    stream->Release(kReadAhead);
    return stream.get();
  }

  explicit Stream(Handler handler) : handler_(std::move(handler)) {}

  void Send(Response response) override {
    const absl::MutexLock lock(mutex_);
    queued_ = std::move(response);
    WriteOrFinish();
  }

  void Close(const absl::Status& status) override {
    const absl::MutexLock lock(mutex_);
    if (!closing_) closing_ = status;
    WriteOrFinish();
  }

  void Release(int requests) override {
    const absl::MutexLock lock(mutex_);
    credit_ += requests;
    Read();
  }

 private:
  void Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (closing_ || reading_ || credit_ == 0) return;
    --credit_;
    reading_ = true;
    this->StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) return Close(absl::OkStatus());
    handler_(self_, std::exchange(incoming_, {}));
    const absl::MutexLock lock(mutex_);
    reading_ = false;
    Read();
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    writing_ = false;
    if (!ok && !closing_) closing_ = absl::OkStatus();
    WriteOrFinish();
  }

  void OnCancel() override { Close(absl::CancelledError()); }

  void OnDone() override {
    const std::shared_ptr<Stream> self = std::move(self_);
    handler_(self, std::nullopt);
  }

  // gRPC allows one write at a time, and none after Finish().
  void WriteOrFinish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (writing_) return;
    if (closing_) {
      writing_ = true;
      this->Finish(ToGrpc(*closing_));
    } else if (queued_) {
      outgoing_ = *std::move(queued_);
      queued_.reset();
      writing_ = true;
      this->StartWrite(&outgoing_);
    }
  }

  const Handler handler_;
  std::shared_ptr<Stream> self_;
  Request incoming_;
  absl::Mutex mutex_;
  Response outgoing_ ABSL_GUARDED_BY(mutex_);
  std::optional<Response> queued_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> closing_ ABSL_GUARDED_BY(mutex_);
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  int credit_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lockstep::coordinator
