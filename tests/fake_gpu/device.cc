// The fake GPU's memory, streams and events. With this library in LD_PRELOAD, a C++ trainer uses
// the fake GPU as its device.

#include "tests/fake_gpu/device.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <thread>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "common/job/fingerprint.h"
#include "lockstep/process.h"
#include "tests/nccl/backend.h"
#include "worker/collective/cuda.h"
#include "worker/collective/streams.h"
#include "worker/runtime/kernel_settings.h"

namespace lockstep::test::fake_gpu {
namespace {

constexpr c10::StreamId kSideStream = 1;
constexpr c10::StreamId kNcclStream = 2;

c10::Stream StreamOf(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

bool IsIdle(c10::StreamId id) { return id != kNcclStream || stand_in::IsIdle(NcclStream()); }

void Drain(c10::StreamId id) {
  while (!IsIdle(id)) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

// An event is the id of the stream on which it was recorded.
c10::StreamId& RecordedOn(void* event) { return *static_cast<c10::StreamId*>(event); }

class Streams final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override { return StreamOf(current); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return StreamOf(std::exchange(current, stream.id()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool high_priority) const override {
    return StreamOf(high_priority ? kNcclStream : kSideStream);
  }
  bool queryStream(const c10::Stream& stream) const override { return IsIdle(stream.id()); }
  void synchronizeStream(const c10::Stream& stream) const override {
    NoteHostWait();
    Drain(stream.id());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new c10::StreamId;
    RecordedOn(*event) = stream.id();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<c10::StreamId*>(event);
  }
  void block(void* event, const c10::Stream& /*stream*/) const override {
    Drain(RecordedOn(event));
  }
  bool queryEvent(void* event) const override { return IsIdle(RecordedOn(event)); }
  void synchronizeEvent(void* event) const override {
    synchronizeStream(StreamOf(RecordedOn(event)));
  }
  double elapsedTime(void* /*start*/, void* /*end*/, c10::DeviceIndex /*device*/) const override {
    return 1;
  }

 private:
  static inline thread_local c10::StreamId current = 0;
};

class Memory final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, kDevice};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { NoteHostWait(); }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  bool isPinnedPtr(const void* /*data*/) const override { return false; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

const bool kRegistered = [] {
  c10::register_privateuse1_backend("fake_gpu");
  const c10::impl::DeviceGuardImplRegistrar registrar(kDevice.type(), new Streams);
  c10::SetAllocator(kDevice.type(), new Memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

void NoteHostWait() {
  if (const char* prefix = std::getenv("HOST_WAITS")) {
    std::ofstream(prefix + std::to_string(getpid()), std::ios::app) << '.';
  }
}

void* NcclStream() {
  static void* const stream = stand_in::CreateStream();
  return stream;
}

}  // namespace lockstep::test::fake_gpu

// These three take the place of the functions that ask CUDA.
namespace lockstep {

c10::Device device() { return test::fake_gpu::kDevice; }

absl::StatusOr<collective::BackendKind> collective::BackendFor(c10::Device device) {
  return Nccl(test::LoadStandIn().value(), device, [device] {
    return NcclStream{test::fake_gpu::NcclStream(),
                      [current = CurrentStream(device)] { return current.query(); }};
  });
}

JobFingerprint engine::DescribeKernels(c10::Device /*device*/) {
  return {{"processor", "fake_gpu"}};
}

}  // namespace lockstep
