#pragma once

#include <c10/core/Device.h>

// A device of PyTorch's PrivateUse1 kind whose memory is the host's, so that the engine's branches
// for a GPU run without one.
//
// As on a GPU, its tensors cannot be mixed with the CPU's, and each wait of the host is a distinct
// act: it adds a byte to a file, whose name is $HOST_WAITS and the pid. Its streams run their work
// at once, except the one of high priority, which is the NCCL stand-in's. So it shows a missing
// wait for a collective, but no race between other streams.
namespace lockstep::test::fake_gpu {

inline const c10::Device kDevice(c10::kPrivateUse1, 0);

void NoteHostWait();
void* NcclStream();

}  // namespace lockstep::test::fake_gpu
