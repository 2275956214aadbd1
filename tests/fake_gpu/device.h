#pragma once

#include <c10/core/Device.h>

// A fake GPU: a device of PyTorch's PrivateUse1 kind whose memory is the host's, so that the
// engine's branches for a GPU run without one.
//
// As on a GPU, its tensors cannot be mixed with the CPU's, and the host has to wait for it
// explicitly. Each such wait adds a byte to a file, whose name is $HOST_WAITS followed by the pid.
// Its streams run their work at once, except for the stream of high priority, which is the NCCL
// stand-in's. So it shows a missing wait for a collective, but no race between other streams.
namespace lockstep::test::fake_gpu {

inline const c10::Device kDevice(c10::kPrivateUse1, 0);

void NoteHostWait();
// Returns the stand-in's stream. There is one per process, as there is one device.
void* NcclStream();

}  // namespace lockstep::test::fake_gpu
