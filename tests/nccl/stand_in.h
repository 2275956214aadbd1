#pragma once

// A stand-in for libnccl that works on host memory, between threads or processes. It exports NCCL's
// own symbols, and what follows here in place of CUDA's. It is no substitute for a GPU.
//
// It keeps these rules, which come from NCCL's user guide and source (2.26 to 2.30):
//
// - A configuration is read up to its own size, and rejected without its magic number.
//   NCCL_COMM_BLOCKING overrides its `blocking`. (init.cc: parseCommConfig, envConfigOverride)
// - On a non-blocking communicator, a call returns ncclInProgress, and its kernel reaches the
//   stream only later. Another call meanwhile is an invalid argument, which sticks to the
//   communicator. (groups.rst; init.cc: ncclCommEnsureReady; enqueue.cc: ncclEnqueueCheck)
// - Two ranks connect at their first send and receive, and each waits for the other there.
//   Collectives connect at their first use too, unless NCCL_RUNTIME_CONNECT is 0. (enqueue.cc)
// - An abort blocks, and ends a connect. The communicator is gone afterwards. (communicators.rst)
// - One thread at a time calls a communicator. (threadsafety.rst)
//
// Where NCCL's behaviour would be undefined, the stand-in ends the process. It also shows the worst
// that NCCL may do:
//
// - A dead peer gives no error, as on NVLink. A connect or a kernel just never ends.
// - An aborted kernel writes garbage, and does so after the abort has returned.
// - Its peers' kernels then end in success, with garbage. (device/prims_simple.h: postPeer)
namespace lockstep::test::stand_in {

inline constexpr int kMaxRanks = 8;

// The hook is called for each of these events, on the thread where it happens. It may block or
// kill:
//
//   nccl_connecting     A rank has begun to join a communicator, and its peers wait for it.
//   nccl_lazy_connect   A call sets up connections that it is the first to use.
//   nccl_send           A send is queued.
//   nccl_kernel         A kernel begins. True makes it fail with a network error instead.
//   nccl_aborting       ncclCommAbort has told the kernels to end, and is about to return.
//   nccl_late_write     An aborted kernel has written its garbage.
using Hook = bool (*)(const char* event);
void SetHook(Hook hook);

// Sets the version that ncclGetVersion returns.
void SetVersion(int version);

void* CreateStream();
bool IsIdle(void* stream);
void DestroyStream(void* stream);

}  // namespace lockstep::test::stand_in
