#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include <absl/log/check.h>
#include <absl/time/clock.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/support/async_stream.h>

// These classes serve thousands of gRPC streams on one thread. None of them is thread-safe.
namespace lockstep::bench {

// Runs timers, and the handlers of the operations on one completion queue.
class CompletionLoop {
 public:
  using Handler = std::function<void(bool ok)>;

  grpc::CompletionQueue* queue() { return &queue_; }
  // Returns the tag for an operation on the queue. `handler` runs when the operation completes.
  static void* Tag(Handler handler) { return new Handler(std::move(handler)); }
  void At(absl::Time time, std::function<void()> action) {
    timers_.emplace(time, std::move(action));
  }

  // Runs `action` when nothing is waiting on the queue.
  void WhenIdle(std::function<void()> action) { idle_actions_.push_back(std::move(action)); }

  [[noreturn]] void Run() {
    while (true) {
      while (!timers_.empty() && timers_.begin()->first <= absl::Now())
        timers_.extract(timers_.begin()).mapped()();
      void* tag = nullptr;
      bool ok = false;
      absl::Time next = timers_.empty() ? absl::Now() + absl::Seconds(1) : timers_.begin()->first;
      if (!idle_actions_.empty()) next = absl::UnixEpoch();
      if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(next)) ==
          grpc::CompletionQueue::GOT_EVENT) {
        (*std::unique_ptr<Handler>(static_cast<Handler*>(tag)))(ok);
      } else if (!idle_actions_.empty()) {
        idle_actions_.front()();
        idle_actions_.pop_front();
      }
    }
  }

 private:
  std::deque<std::function<void()>> idle_actions_;
  grpc::CompletionQueue queue_;
  std::multimap<absl::Time, std::function<void()>> timers_;
};

// Sends as a ReconnectingStream does, but without threads of its own: a fresh message after
// SendSoon(), and when a heartbeat is due. It must never be destroyed, since pending handlers point
// to it.
template <typename Request, typename Response>
class AsyncStream {
 public:
  explicit AsyncStream(CompletionLoop& loop) : loop_(loop) {}
  virtual ~AsyncStream() = default;

  void SendSoon() {
    send_due_ = true;
    if (writing_ || hung_up_) return;
    send_due_ = false;
    writing_ = true;
    sent_at_ = absl::Now();
    stream_->Write(Compose(), CompletionLoop::Tag([this](bool ok) { OnWritten(ok); }));
  }

  void HangUp() {
    hung_up_ = true;
    context_.TryCancel();
  }

 protected:
  virtual Request Compose() = 0;
  virtual void Receive(const Response& response) = 0;

  template <typename Stub, typename Method>
  void Open(Stub& stub, Method method) {
    stream_ = (stub.*method)(&context_, loop_.queue());
    stream_->StartCall(CompletionLoop::Tag([this](bool ok) {
      Read();
      send_due_ = true;
      OnWritten(ok);
      SendHeartbeats();
    }));
  }

  void SetHeartbeat(int milliseconds) { heartbeat_ = absl::Milliseconds(milliseconds); }
  CompletionLoop& loop() { return loop_; }

 private:
  void OnWritten(bool ok) {
    CHECK(ok || hung_up_) << "the coordinator has closed a stream";
    writing_ = false;
    if (send_due_) SendSoon();
  }

  void Read() {
    stream_->Read(&incoming_, CompletionLoop::Tag([this](bool ok) {
      if (!ok || hung_up_) return;
      Receive(incoming_);
      Read();
    }));
  }

  void SendHeartbeats() {
    if (hung_up_) return;
    if (absl::Now() >= sent_at_ + heartbeat_) SendSoon();
    loop_.At(std::max(sent_at_ + heartbeat_, absl::Now() + absl::Milliseconds(10)),
             [this] { SendHeartbeats(); });
  }

  CompletionLoop& loop_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> stream_;
  Response incoming_;
  absl::Duration heartbeat_ = absl::Milliseconds(500);
  absl::Time sent_at_;
  bool writing_ = true;
  bool send_due_ = false;
  bool hung_up_ = false;
};

}  // namespace lockstep::bench
