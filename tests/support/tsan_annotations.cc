// Shows ThreadSanitizer the ordering that absl::Mutex and gRPC provide. The prebuilt libraries are
// not instrumented, so these take the place of their functions, and call the real ones.

#include <dlfcn.h>

#include <utility>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizer's own names.
extern "C" {
void __tsan_acquire(void* address);
void __tsan_release(void* address);
void AnnotateIgnoreReadsBegin(const char* file, int line);
void AnnotateIgnoreReadsEnd(const char* file, int line);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

using absl::synchronization_internal::KernelTimeout;

// The library's definition of the function that calls this.
template <typename Signature>
[[gnu::noinline]] Signature* Real() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Signature*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// Abseil evaluates waiters' conditions within these calls, under the lock, where it cannot be seen.
class Inside {
 public:
  Inside(absl::Mutex* mutex, bool held_before, bool held_after)
      : mutex_(mutex), held_after_(held_after) {
    if (held_before) __tsan_release(mutex);
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside() {
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    if (held_after_) __tsan_acquire(mutex_);
  }

 private:
  absl::Mutex* mutex_;
  bool held_after_;
};

}  // namespace

void absl::Mutex::lock() {
  static auto* const real = Real<void(Mutex*)>();
  const Inside inside(this, /*held_before=*/false, /*held_after=*/true);
  real(this);
}

void absl::Mutex::unlock() {
  static auto* const real = Real<void(Mutex*)>();
  const Inside inside(this, /*held_before=*/true, /*held_after=*/false);
  real(this);
}

bool absl::Mutex::AwaitCommon(const Condition& cond, KernelTimeout t) {
  static auto* const real = Real<bool(Mutex*, const Condition&, KernelTimeout)>();
  const Inside inside(this, /*held_before=*/true, /*held_after=*/true);
  return real(this, cond, t);
}

bool absl::Mutex::LockWhenCommon(const Condition& cond, KernelTimeout t, bool write) {
  static auto* const real = Real<bool(Mutex*, const Condition&, KernelTimeout, bool)>();
  const Inside inside(this, /*held_before=*/false, /*held_after=*/true);
  return real(this, cond, t, write);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, KernelTimeout t) {
  static auto* const real = Real<bool(CondVar*, Mutex*, KernelTimeout)>();
  const Inside inside(mutex, /*held_before=*/true, /*held_after=*/true);
  return real(this, mutex, t);
}

#ifdef ABSL_HAVE_THREAD_SANITIZER
// Under this sanitizer the header calls it, but the prebuilt library does not have it.
void absl::Mutex::Dtor() {}
#endif

// What precedes the start of a batch of operations happens before its completion.

extern "C" grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops,
                                                 void* tag, void* reserved) {
  static auto* const real = Real<decltype(grpc_call_start_batch)>();
  __tsan_release(tag);
  // So does gRPC's reading of the batch, which follows the release.
  AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  const grpc_call_error error = real(call, ops, nops, tag, reserved);
  AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
  return error;
}

struct grpc_cq_completion;  // NOLINT(readability-identifier-naming)

void grpc_cq_end_op(grpc_completion_queue* queue, void* tag, absl::Status error,
                    void (*done)(void*, grpc_cq_completion*), void* argument,
                    grpc_cq_completion* storage, bool internal) {
  static auto* const real = Real<decltype(grpc_cq_end_op)>();
  __tsan_acquire(tag);
  real(queue, tag, std::move(error), done, argument, storage, internal);
}
