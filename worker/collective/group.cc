#include "worker/collective/group.h"

#include <deque>
#include <exception>
#include <optional>
#include <thread>
#include <utility>

#include <absl/base/no_destructor.h>
#include <absl/synchronization/mutex.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "common/status.h"
#include "worker/collective/errors.h"
#include "worker/collective/vote.h"

namespace lockstep::collective {
namespace {

struct Census {
  absl::Mutex mutex;
  int threads ABSL_GUARDED_BY(mutex) = 0;
};

Census& TheCensus() {
  static absl::NoDestructor<Census> census;
  return *census;
}

void CountThreads(int change) {
  Census& census = TheCensus();
  const absl::MutexLock lock(census.mutex);
  census.threads += change;
}

}  // namespace

// What a Group shares with its thread.
class Group::Driver : public std::enable_shared_from_this<Driver> {
 public:
  Driver(BackendKind kind, std::shared_ptr<Store> store)
      : kind_(std::move(kind)), store_(std::move(store)) {}

  // The thread's whole life.
  void Run(const Membership& self) {
    std::optional<c10::StreamGuard> stream;
    std::unique_ptr<Backend> backend;
    try {
      if (!kind_.device.is_cpu()) {
        // On the default stream, an operation would wait for the rest of the backward pass.
        stream.emplace(
            c10::impl::VirtualGuardImpl(kind_.device.type()).getStreamFromGlobalPool(kind_.device));
      }
      const absl::Status connected =
          kind_.needs_vote ? vote_.Connect(*store_, self) : absl::OkStatus();
      if (connected.ok()) backend = kind_.connect(store_, self);
      Expose(backend.get());
      Fail(connected.ok() ? Serve(*backend) : connected);
    } catch (const std::exception& error) {
      Fail(absl::UnavailableError(Summary(error)));
    }
    Expose(nullptr);
    // Before the abort, which is what can leave garbage on the peers.
    vote_.Close();
    try {
      if (backend != nullptr && !in_flight_.empty()) backend->Abort();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The group has failed already.
    }
    backend.reset();
    in_flight_.clear();
  }

  void Enqueue(Operation operation) {
    Request request{.operation = std::move(operation)};
    if (!kind_.device.is_cpu()) {
      request.ready = std::make_unique<c10::Event>(kind_.device.type());
      request.ready->record(
          c10::impl::VirtualGuardImpl(kind_.device.type()).getStream(kind_.device));
    }
    const absl::MutexLock lock(mutex_);
    queue_.push_back(std::move(request));
  }

  absl::Status Wait() {
    const absl::MutexLock lock(mutex_);
    waiting_ = true;
    const auto over = [this]()
                          ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !waiting_ || !status_.ok(); };
    mutex_.Await(absl::Condition(&over));
    return waiting_ ? status_ : absl::OkStatus();
  }

  absl::Status status() {
    const absl::MutexLock lock(mutex_);
    return status_;
  }

  Connection connection() {
    const absl::MutexLock lock(mutex_);
    return connection_;
  }

  void Fail(const absl::Status& error) {
    {
      const absl::MutexLock lock(mutex_);
      status_.Update(error);
      if (backend_ != nullptr) backend_->Interrupt();
    }
    store_->Cancel();
    vote_.Cancel();
  }

 private:
  struct Request {
    Operation operation;
    // Marks the point on the caller's stream after which the tensors may be used.
    std::unique_ptr<c10::Event> ready;
    Backend::Poll poll;
  };

  void Expose(Backend* backend) {
    const absl::MutexLock lock(mutex_);
    backend_ = backend;
    if (backend != nullptr) connection_ = backend->connection();
  }

  // Returns only with the group's failure.
  absl::Status Serve(Backend& backend) {
    const auto wake = [driver = shared_from_this()] {
      const absl::MutexLock lock(driver->mutex_);
      driver->woken_ = true;
    };
    const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return !status_.ok() || woken_ || !queue_.empty() || (waiting_ && in_flight_.empty());
    };
    while (true) {
      std::deque<Request> requests;
      bool waiting = false;
      {
        const absl::MutexLock lock(mutex_);
        mutex_.AwaitWithTimeout(absl::Condition(&has_work), in_flight_.empty()
                                                                ? absl::InfiniteDuration()
                                                                : kind_.poll_interval);
        RETURN_IF_ERROR(status_);
        requests.swap(queue_);
        waiting = waiting_;
        woken_ = false;
      }
      for (Request& next : requests) {
        Request& request = in_flight_.emplace_back(std::move(next));
        if (request.ready != nullptr) {
          request.ready->block(
              c10::impl::VirtualGuardImpl(kind_.device.type()).getStream(kind_.device));
        }
        request.poll = backend.Start(request.operation, wake);
      }
      while (!in_flight_.empty() && in_flight_.front().poll()) in_flight_.pop_front();
      if (!waiting || !in_flight_.empty()) continue;
      if (kind_.needs_vote) RETURN_IF_ERROR(vote_.Cast());
      const absl::MutexLock lock(mutex_);
      RETURN_IF_ERROR(status_);
      waiting_ = false;
    }
  }

  const BackendKind kind_;
  const std::shared_ptr<Store> store_;
  Vote vote_;
  // Changed only by the thread, and read by others only while it sleeps on the mutex. It keeps the
  // tensors alive for as long as the backend may touch them.
  std::deque<Request> in_flight_;

  absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Backend* backend_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Connection connection_ ABSL_GUARDED_BY(mutex_);
  std::deque<Request> queue_ ABSL_GUARDED_BY(mutex_);
  bool waiting_ ABSL_GUARDED_BY(mutex_) = false;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
};

Group::Group(const BackendKind& kind, std::shared_ptr<Store> store, const Membership& self)
    : rank_(self.rank),
      size_(self.size),
      on_cpu_(kind.device.is_cpu()),
      driver_(std::make_shared<Driver>(kind, std::move(store))) {
  if (size_ == 1) return;
  CountThreads(+1);
  std::thread([driver = driver_, self]() mutable {
    driver->Run(self);
    driver.reset();
    CountThreads(-1);
  }).detach();
}

Group::~Group() { Abort(); }

void Group::Start(Operation operation) {
  if (size_ > 1) {
    driver_->Enqueue(std::move(operation));
  } else if (operation.input.defined()) {
    operation.output.copy_(operation.input);
  }
}

Connection Group::connection() const {
  return size_ > 1 ? driver_->connection() : Connection{.shares_memory = on_cpu_};
}

absl::Status Group::Wait() { return size_ > 1 ? driver_->Wait() : status(); }

absl::Status Group::status() const { return driver_->status(); }

void Group::Abort() { driver_->Fail(absl::CancelledError("the generation is over")); }

bool Group::AwaitCleanUp(absl::Duration timeout) {
  Census& census = TheCensus();
  const absl::MutexLock lock(census.mutex);
  return census.mutex.AwaitWithTimeout(
      absl::Condition(+[](int* threads) { return *threads == 0; }, &census.threads), timeout);
}

}  // namespace lockstep::collective
