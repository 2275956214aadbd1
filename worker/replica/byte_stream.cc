#include "worker/replica/byte_stream.h"

#include <algorithm>

namespace lockstep::engine {

at::Tensor AsBytes(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

void ByteStream::Read(const at::Tensor& chunk) {
  const int64_t size =
      Advance(chunk, [](const at::Tensor& own, const at::Tensor& piece) { piece.copy_(own); });
  chunk.slice(0, size).zero_();
}

void ByteStream::Write(const at::Tensor& chunk) {
  Advance(chunk, [](const at::Tensor& own, const at::Tensor& piece) { own.copy_(piece); });
}

int64_t ByteStream::Advance(const at::Tensor& chunk,
                            absl::FunctionRef<void(const at::Tensor&, const at::Tensor&)> copy) {
  int64_t done = 0;
  while (done < chunk.numel()) {
    if (!rest_.defined() || rest_.numel() == 0) {
      if (next_ == tensors_.size()) break;
      // A tensor that is not contiguous is copied here, so only one such copy exists at a time.
      rest_ = AsBytes(tensors_[next_++].contiguous());
    }
    const int64_t size = std::min(rest_.numel(), chunk.numel() - done);
    copy(rest_.narrow(0, 0, size), chunk.narrow(0, done, size));
    rest_ = rest_.slice(0, size);
    done += size;
  }
  return done;
}

}  // namespace lockstep::engine
