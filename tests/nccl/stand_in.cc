// This file takes nothing from the code under test. Its numbers and layouts are those of nccl.h.

#include "tests/nccl/stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "tests/nccl/fabric.h"

namespace lockstep::test::stand_in {
namespace {

using namespace std::chrono_literals;

constexpr int kSuccess = 0;
constexpr int kSystemError = 2;
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;
constexpr int kRemoteError = 6;
constexpr int kInProgress = 7;
constexpr size_t kIdBytes = 128;

std::atomic<Hook> hook = nullptr;
std::atomic<int> version = 22809;

bool CallHook(const char* event) {
  const Hook call = hook;
  return call != nullptr && call(event);
}

void Require(bool holds, const char* rule) {
  if (holds) return;
  (void)std::fprintf(stderr, "NCCL stand-in: %s\n", rule);
  std::abort();
}

bool IsSetTo(const char* variable, std::string_view value) {
  const char* actual = std::getenv(variable);
  return actual != nullptr && actual == value;
}

class Stream {
 public:
  ~Stream() { Push(nullptr); }

  void Push(std::function<void()> kernel) {
    const std::scoped_lock lock(mutex_);
    kernels_.push_back(std::move(kernel));
    pushed_.notify_one();
  }

  bool idle() {
    const std::scoped_lock lock(mutex_);
    return kernels_.empty();
  }

 private:
  void Run() {
    for (std::unique_lock lock(mutex_);; kernels_.pop_front()) {
      pushed_.wait(lock, [this] { return !kernels_.empty(); });
      const std::function<void()>& kernel = kernels_.front();
      if (!kernel) return;
      lock.unlock();
      kernel();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<std::function<void()>> kernels_;
  std::jthread thread_{[this] { Run(); }};
};

// One rank's end of a message. The other end must be of the same call and size.
struct Transfer {
  bool sends;
  int peer;
  char* bytes;
  size_t size;
};

// All that one call, or one group of calls, does on the stream.
struct Kernel {
  // The kind of call, by which a mismatch between ranks is detected.
  uint64_t kind;
  Stream* stream;
  std::vector<Transfer> transfers;
  std::vector<std::pair<void*, size_t>> outputs;
  // This runs once the transfers are done.
  std::function<void()> finish = [] {};
};

constexpr uint64_t kPointToPoint = 0;
constexpr uint64_t kAllReduce = 1;
constexpr uint64_t kBroadcast = 2;
constexpr uint64_t kAllGather = 3;

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(int rank, int size, bool blocking) : rank(rank), size(size), blocking_(blocking) {}
  ~Communicator() {
    if (fabric_ != nullptr) munmap(fabric_, sizeof(Fabric));
  }

  int Connect(const std::string& path) {
    return InBackground([this, path] {
      const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
      if (file < 0) return kSystemError;
      fabric_ = static_cast<Fabric*>(
          mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
      close(file);
      CallHook("nccl_connecting");
      ++fabric_->ranks_connected;
      return Await([this] { return fabric_->ranks_connected == size; });
    });
  }

  // Returns the error of a call that the communicator cannot take now, or else kSuccess.
  int CheckReady() {
    if (int expected = kInProgress; state.compare_exchange_strong(expected, kInvalidArgument)) {
      return kInvalidArgument;
    }
    return state;
  }

  int Launch(Kernel kernel) {
    return InBackground([this, kernel = std::move(kernel)] {
      std::this_thread::sleep_for(50us);
      const int connected = ConnectFor(kernel);
      if (connected != kSuccess) return connected;
      kernel.stream->Push([self = shared_from_this(), kernel] { self->Run(kernel); });
      return kSuccess;
    });
  }

  void Abort() {
    aborted_ = true;
    if (background_.joinable()) background_.join();
    CallHook("nccl_aborting");
    abort_returned_ = true;
  }

  const int rank;
  const int size;
  std::atomic<int> state = kSuccess;
  std::mutex in_use;

 private:
  int InBackground(std::function<int()> work) {
    if (blocking_) return state = work();
    if (background_.joinable()) background_.join();
    state = kInProgress;
    background_ = std::thread([this, work = std::move(work)] {
      int expected = kInProgress;
      state.compare_exchange_strong(expected, work());
    });
    return kInProgress;
  }

  int Await(const std::function<bool()>& done) const {
    while (!done()) {
      if (aborted_) return kSystemError;
      std::this_thread::sleep_for(200us);
    }
    return kSuccess;
  }

  Pipe& PipeOf(const Transfer& transfer) const {
    return transfer.sends ? fabric_->pipes[rank][transfer.peer]
                          : fabric_->pipes[transfer.peer][rank];
  }

  int ConnectFor(const Kernel& kernel) {
    if (kernel.kind != kPointToPoint) {
      if (!std::exchange(used_[kernel.kind], true) && !IsSetTo("NCCL_RUNTIME_CONNECT", "0")) {
        CallHook("nccl_lazy_connect");
      }
      return kSuccess;
    }
    bool any_new = false;
    for (const Transfer& transfer : kernel.transfers) {
      Pipe& pipe = PipeOf(transfer);
      any_new |= !(transfer.sends ? pipe.has_sender : pipe.has_receiver).exchange(true);
    }
    if (any_new) CallHook("nccl_lazy_connect");
    return Await([&] {
      return std::ranges::all_of(kernel.transfers, [&](const Transfer& transfer) {
        return PipeOf(transfer).has_sender && PipeOf(transfer).has_receiver;
      });
    });
  }

  // Moves what it can of one message, and returns whether any bytes moved. Each message begins with
  // a label, whose bytes `moved` counts too.
  bool Advance(const Transfer& transfer, uint64_t kind, uint64_t& label, size_t& moved) const {
    const uint64_t expected = (transfer.size << 2U) | kind;
    if (transfer.sends) label = expected;
    const bool in_label = moved < sizeof(label);
    char* next = in_label ? reinterpret_cast<char*>(&label) + moved
                          : transfer.bytes + (moved - sizeof(label));
    const size_t wanted = sizeof(label) + (in_label ? 0 : transfer.size) - moved;
    Pipe& pipe = PipeOf(transfer);
    const size_t count = transfer.sends ? pipe.Write(next, wanted) : pipe.Read(next, wanted);
    moved += count;
    Require(moved < sizeof(label) || label == expected || fabric_->poisoned,
            "two ranks made different calls");
    return count > 0;
  }

  void Run(const Kernel& kernel) {
    if (CallHook("nccl_kernel")) state = kRemoteError;
    std::vector<uint64_t> labels(kernel.transfers.size());
    std::vector<size_t> moved(kernel.transfers.size());
    while (!aborted_ && !fabric_->poisoned) {
      bool done = true;
      bool advanced = false;
      for (size_t i = 0; i < moved.size(); ++i) {
        if (moved[i] == sizeof(uint64_t) + kernel.transfers[i].size) continue;
        done = false;
        if (state != kRemoteError) {
          advanced |= Advance(kernel.transfers[i], kernel.kind, labels[i], moved[i]);
        }
      }
      if (done) return kernel.finish();
      if (!advanced) std::this_thread::sleep_for(100us);
    }
    const bool aborted_here = aborted_;
    fabric_->poisoned = true;
    if (aborted_here) {
      while (!abort_returned_) std::this_thread::sleep_for(1ms);
      std::this_thread::sleep_for(20ms);
    }
    // These bytes are NaN in every floating-point type.
    for (const auto& [output, bytes] : kernel.outputs) std::memset(output, 0xff, bytes);
    if (aborted_here) CallHook("nccl_late_write");
  }

  const bool blocking_;
  Fabric* fabric_ = nullptr;
  std::thread background_;
  std::map<uint64_t, bool> used_;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> abort_returned_ = false;
};

// These are never destroyed, since a process may exit with a communicator in use.
std::mutex registry_mutex;
auto& communicators = *new std::map<void*, std::shared_ptr<Communicator>>;

// Holds a communicator for the length of one call.
class Call {
 public:
  explicit Call(void* handle) {
    const std::scoped_lock lock(registry_mutex);
    Require(communicators.contains(handle), "a communicator was used after its abort");
    communicator_ = communicators.at(handle);
    in_use_ = std::unique_lock(communicator_->in_use, std::try_to_lock);
    Require(in_use_.owns_lock(), "two threads called a communicator at once");
  }

  Communicator* operator->() const { return communicator_.get(); }

 private:
  std::shared_ptr<Communicator> communicator_;
  std::unique_lock<std::mutex> in_use_;
};

// This thread's open group of calls.
struct OpenGroup {
  int depth = 0;
  void* communicator = nullptr;
  Kernel kernel{};
};
thread_local OpenGroup open_group;

// Calls `use` with a value of the C++ type that has this ncclDataType_t.
template <typename Use>
auto WithType(int type, Use use) {
  switch (type) {
    case 1:
      return use(uint8_t{});
    case 2:
      return use(int32_t{});
    case 4:
      return use(int64_t{});
    case 6:
      return use(c10::Half{});
    case 7:
      return use(float{});
    case 8:
      return use(double{});
    default:
      Require(type == 9, "the stand-in lacks this data type");
      return use(c10::BFloat16{});
  }
}

size_t BytesOf(size_t count, int type) {
  return count * WithType(type, [](auto value) { return sizeof(value); });
}

char* Writable(const void* bytes) { return static_cast<char*>(const_cast<void*>(bytes)); }

// `describe` gets the rank and the size, and fills in the kernel.
int Collective(uint64_t kind, void* handle, void* stream,
               const std::function<void(int, int, Kernel&)>& describe) {
  Require(open_group.depth == 0, "the stand-in groups only sends and receives");
  const Call call(handle);
  if (const int error = call->CheckReady(); error != kSuccess) return error;
  Kernel kernel{.kind = kind, .stream = static_cast<Stream*>(stream)};
  describe(call->rank, call->size, kernel);
  return call->Launch(std::move(kernel));
}

int PointToPoint(const Transfer& transfer, void* handle, void* stream) {
  Require(open_group.depth > 0, "the stand-in sends and receives only within a group");
  const Call call(handle);
  if (const int error = call->CheckReady(); error != kSuccess) return error;
  if (transfer.peer < 0 || transfer.peer >= call->size) return kInvalidArgument;
  open_group.communicator = handle;
  open_group.kernel.stream = static_cast<Stream*>(stream);
  open_group.kernel.transfers.push_back(transfer);
  if (transfer.sends) {
    CallHook("nccl_send");
  } else {
    open_group.kernel.outputs.emplace_back(transfer.bytes, transfer.size);
  }
  return kSuccess;
}

}  // namespace

void SetHook(Hook new_hook) { hook = new_hook; }
void SetVersion(int new_version) { version = new_version; }
void* CreateStream() { return new Stream; }
bool IsIdle(void* stream) { return static_cast<Stream*>(stream)->idle(); }
void DestroyStream(void* stream) { delete static_cast<Stream*>(stream); }

extern "C" {

int ncclGetVersion(int* result) {
  *result = version;
  return kSuccess;
}

const char* ncclGetErrorString(int result) {
  return result == kRemoteError ? "remote process exited or there was a network error"
                                : "the stand-in refused a call";
}

const char* ncclGetLastError(void* /*comm*/) { return ""; }

// The id names memory that has no file, so that no kind of death leaves it behind. The descriptor
// stays open for as long as the process lives.
int ncclGetUniqueId(char* id) {
  const int file = memfd_create("nccl-stand-in", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(Fabric)) != 0) return kSystemError;
  (void)std::snprintf(id, kIdBytes, "/proc/%d/fd/%d", getpid(), file);
  return kSuccess;
}

int ncclCommInitRankScalable(void** comm, int size, int rank, int id_count, const char* ids,
                             const void* given) {
  struct Config {
    size_t size = sizeof(Config);
    unsigned magic = 0;
    unsigned version = 0;
    int blocking = INT_MIN;
  } config;
  *comm = nullptr;
  std::memcpy(&config, given, std::min(sizeof(config), *static_cast<const size_t*>(given)));
  if (config.magic != 0xcafebeef || id_count < 1 || id_count > size || rank < 0 || rank >= size) {
    return kInvalidArgument;
  }
  Require(size <= kMaxRanks, "the stand-in has too few ranks");
  const bool blocking =
      IsSetTo("NCCL_COMM_BLOCKING", "1") ||
      (!IsSetTo("NCCL_COMM_BLOCKING", "0") && (config.version < 21400 || config.blocking != 0));
  const auto communicator = std::make_shared<Communicator>(rank, size, blocking);
  *comm = communicator.get();
  {
    const std::scoped_lock lock(registry_mutex);
    communicators[*comm] = communicator;
  }
  return communicator->Connect(ids);
}

int ncclCommGetAsyncError(void* comm, int* state) {
  *state = Call(comm)->state;
  return kSuccess;
}

int ncclCommAbort(void* comm) {
  if (comm == nullptr) return kSuccess;
  Require(open_group.depth == 0, "an abort within an open group would wait for that to end");
  const Call call(comm);
  call->Abort();
  const std::scoped_lock lock(registry_mutex);
  communicators.erase(comm);
  return kSuccess;
}

int ncclGroupStart() {
  ++open_group.depth;
  return kSuccess;
}

int ncclGroupEnd() {
  if (open_group.depth == 0) return kInvalidUsage;
  if (--open_group.depth > 0) return kSuccess;
  OpenGroup group = std::exchange(open_group, {});
  return group.communicator == nullptr ? kSuccess
                                       : Call(group.communicator)->Launch(std::move(group.kernel));
}

int ncclSend(const void* source, size_t count, int type, int peer, void* comm, void* stream) {
  return PointToPoint({true, peer, Writable(source), BytesOf(count, type)}, comm, stream);
}

int ncclRecv(void* target, size_t count, int type, int peer, void* comm, void* stream) {
  return PointToPoint({false, peer, Writable(target), BytesOf(count, type)}, comm, stream);
}

int ncclBroadcast(const void* source, void* target, size_t count, int type, int root, void* comm,
                  void* stream) {
  const size_t bytes = BytesOf(count, type);
  return Collective(kBroadcast, comm, stream, [&](int rank, int size, Kernel& kernel) {
    for (int peer = 0; rank == root && peer < size; ++peer) {
      kernel.transfers.push_back({true, peer, Writable(source), bytes});
    }
    kernel.transfers.push_back({false, root, Writable(target), bytes});
    kernel.outputs = {{target, bytes}};
  });
}

int ncclAllGather(const void* source, void* target, size_t count, int type, void* comm,
                  void* stream) {
  const size_t bytes = BytesOf(count, type);
  return Collective(kAllGather, comm, stream, [&](int /*rank*/, int size, Kernel& kernel) {
    for (int peer = 0; peer < size; ++peer) {
      kernel.transfers.push_back({true, peer, Writable(source), bytes});
      kernel.transfers.push_back({false, peer, Writable(target) + (peer * bytes), bytes});
    }
    kernel.outputs = {{target, size * bytes}};
  });
}

int ncclAllReduce(const void* source, void* target, size_t count, int type, int reduction,
                  void* comm, void* stream) {
  Require(reduction == 0, "the stand-in only sums");
  const size_t bytes = BytesOf(count, type);
  return Collective(kAllReduce, comm, stream, [&](int /*rank*/, int size, Kernel& kernel) {
    const auto terms = std::make_shared<std::vector<char>>(size * bytes);
    for (int peer = 0; peer < size; ++peer) {
      kernel.transfers.push_back({true, peer, Writable(source), bytes});
      kernel.transfers.push_back({false, peer, terms->data() + (peer * bytes), bytes});
    }
    kernel.outputs = {{target, bytes}};
    kernel.finish = [=] {
      WithType(type, [&]<typename Number>(Number /*zero*/) {
        auto* sums = reinterpret_cast<Number*>(terms->data());
        for (size_t i = count; i < size * count; i += count) {
          std::transform(sums, sums + count, sums + i, sums, std::plus());
        }
        std::memcpy(target, sums, bytes);
      });
    };
  });
}

}  // extern "C"

}  // namespace lockstep::test::stand_in
