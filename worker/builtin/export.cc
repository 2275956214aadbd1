#include "worker/builtin/export.h"

#include <caffe2/serialize/inline_container.h>

#include <span>
#include <string>
#include <vector>

#include <torch/csrc/jit/serialization/pickler.h>

#include "checkpoint/safetensors.h"
#include "common/base/status.h"
#include "common/os/files.h"
#include "worker/torch_types.h"

namespace lockstep::builtin {
namespace {

// Writes the few things of pickle's protocol 2 that a state_dict needs. libtorch's own pickler
// gives each tensor a typed storage, and the newer types have none.
class Pickle {
 public:
  using Code = torch::jit::PickleOpCode;

  Pickle() { Add(Code::PROTO).AddRaw(uint8_t{2}); }

  Pickle& Add(Code code) { return AddRaw(code); }
  Pickle& AddInt(int64_t value) {
    return Add(Code::LONG1).AddRaw(uint8_t{sizeof(value)}).AddRaw(value);
  }
  Pickle& AddInts(std::span<const int64_t> values) {
    Add(Code::MARK);
    for (const int64_t value : values) AddInt(value);
    return Add(Code::TUPLE);
  }
  Pickle& AddString(std::string_view text) {
    Add(Code::BINUNICODE).AddRaw(static_cast<uint32_t>(text.size()));
    bytes_ += text;
    return *this;
  }
  Pickle& AddGlobal(std::string_view module, std::string_view name) {
    Add(Code::GLOBAL);
    absl::StrAppend(&bytes_, module, "\n", name, "\n");
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <typename Number>
  Pickle& AddRaw(Number value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

  std::string bytes_;
};

// Returns Python's name for a type that has no storage class, and otherwise null.
const char* NameIfUntyped(c10::ScalarType type) {
  switch (type) {
    case c10::kUInt16:
      return "uint16";
    case c10::kUInt32:
      return "uint32";
    case c10::kUInt64:
      return "uint64";
    case c10::kFloat8_e4m3fn:
      return "float8_e4m3fn";
    case c10::kFloat8_e5m2:
      return "float8_e5m2";
    default:
      return nullptr;
  }
}

// Adds the call that torch.save would write for `tensor`, whose bytes are the record data/`key`.
void AddTensor(Pickle& pickle, const checkpoint::TensorView& tensor, const std::string& key) {
  using Code = Pickle::Code;
  const c10::ScalarType type = TypeNamed(tensor.dtype);
  const char* untyped = NameIfUntyped(type);
  pickle.AddGlobal("torch._utils",
                   untyped != nullptr ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
  pickle.Add(Code::MARK);

  pickle.Add(Code::MARK).AddString("storage");
  size_t elements = tensor.bytes.size();
  if (untyped != nullptr) {
    pickle.AddGlobal("torch.storage", "UntypedStorage");
  } else {
    pickle.AddGlobal("torch", absl::StrCat(c10::toString(type), "Storage"));
    elements /= c10::elementSize(type);
  }
  pickle.AddString(key).AddString("cpu").AddInt(static_cast<int64_t>(elements));
  pickle.Add(Code::TUPLE).Add(Code::BINPERSID);

  std::vector<int64_t> strides(tensor.shape.size(), 1);
  for (size_t i = strides.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(tensor.shape[i - 1], 1);
  }
  // These are the offset, the shape, the strides, requires_grad and the hooks.
  pickle.AddInt(0).AddInts(tensor.shape).AddInts(strides).Add(Code::NEWFALSE);
  pickle.AddGlobal("collections", "OrderedDict").Add(Code::EMPTY_TUPLE).Add(Code::REDUCE);
  if (untyped != nullptr) pickle.AddGlobal("torch", untyped);
  pickle.Add(Code::TUPLE).Add(Code::REDUCE);
}

}  // namespace

absl::Status ConvertToPt(const std::filesystem::path& safetensors,
                         const std::filesystem::path& output) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(safetensors));
  ASSIGN_OR_RETURN(const auto tensors, checkpoint::DecodeFile(file.bytes()));
  Pickle pickle;
  pickle.Add(Pickle::Code::EMPTY_DICT).Add(Pickle::Code::MARK);
  for (int key = 0; const checkpoint::TensorView& tensor : tensors) {
    AddTensor(pickle.AddString(tensor.name), tensor, absl::StrCat(key++));
  }
  pickle.Add(Pickle::Code::SETITEMS).Add(Pickle::Code::STOP);

  return WriteFile(output, [&](ByteSink sink) {
    absl::Status status;
    caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
      if (status.ok()) status = sink({static_cast<const char*>(bytes), size});
      return size;
    });
    archive.writeRecord("data.pkl", pickle.bytes().data(), pickle.bytes().size());
    for (int key = 0; const checkpoint::TensorView& tensor : tensors) {
      archive.writeRecord(absl::StrCat("data/", key++), tensor.bytes.data(), tensor.bytes.size());
    }
    archive.writeEndOfFile();
    return status;
  });
}

}  // namespace lockstep::builtin
