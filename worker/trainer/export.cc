#include "worker/trainer/export.h"

#include <caffe2/serialize/inline_container.h>

#include <string>
#include <vector>

#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "checkpoint/safetensors.h"
#include "common/files.h"
#include "common/status.h"
#include "worker/torch_types.h"

namespace lockstep::trainer {

absl::Status ConvertToPt(const std::filesystem::path& safetensors,
                         const std::filesystem::path& output) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(safetensors));
  ASSIGN_OR_RETURN(const auto views, checkpoint::DecodeFile(file.bytes()));
  c10::Dict<std::string, at::Tensor> state;
  for (const checkpoint::TensorView& view : views) {
    state.insert(view.name, at::from_blob(const_cast<char*>(view.bytes.data()), view.shape,
                                          TypeNamed(view.dtype)));
  }

  // torch::pickle_save would tag the dict with its TorchScript type, which torch.load refuses
  // unless it is allowed to run arbitrary code.
  std::string pickle;
  torch::jit::Pickler pickler([&](const char* bytes, size_t size) { pickle.append(bytes, size); },
                              nullptr, nullptr, nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(state);
  pickler.stop();

  return WriteFile(output, [&](ByteSink sink) {
    absl::Status status;
    caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
      if (status.ok()) status = sink({static_cast<const char*>(bytes), size});
      return size;
    });
    archive.writeRecord("data.pkl", pickle.data(), pickle.size());
    for (int number = 0; const at::Tensor& tensor : pickler.tensorData()) {
      archive.writeRecord(absl::StrCat("data/", number++), tensor.const_data_ptr(),
                          tensor.nbytes());
    }
    archive.writeEndOfFile();
    return status;
  });
}

}  // namespace lockstep::trainer
