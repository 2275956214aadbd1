#include "worker/builtin/pt_file.h"

#include <caffe2/serialize/inline_container.h>

#include <bit>
#include <map>
#include <string>
#include <vector>

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>
#include <torch/csrc/jit/serialization/pickler.h>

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
  Pickle& AddFloat(double value) {
    return Add(Code::BINFLOAT).AddRaw(__builtin_bswap64(std::bit_cast<uint64_t>(value)));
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

// Turns a tree into a pickle, and collects the tensors whose bytes are the records data/0, data/1
// and so on.
class TreePickler {
 public:
  using Code = Pickle::Code;
  using Json = nlohmann::json;

  explicit TreePickler(std::span<const checkpoint::TensorView> tensors) {
    for (const checkpoint::TensorView& tensor : tensors) {
      tensors_[tensor.name] = at::from_blob(const_cast<char*>(tensor.bytes.data()), tensor.shape,
                                            TypeNamed(tensor.dtype));
    }
  }

  absl::Status Add(const Json& node) {
    if (node.is_array()) return AddTagged(node.at(0), node);
    if (node.is_null()) {
      pickle_.Add(Code::NONE);
    } else if (node.is_boolean()) {
      pickle_.Add(node.get<bool>() ? Code::NEWTRUE : Code::NEWFALSE);
    } else if (node.is_number_integer()) {
      pickle_.AddInt(node.get<int64_t>());
    } else if (node.is_number()) {
      pickle_.AddFloat(node.get<double>());
    } else {
      pickle_.AddString(node.get<std::string>());
    }
    return absl::OkStatus();
  }

  const std::string& Finish() { return pickle_.Add(Code::STOP).bytes(); }
  const std::vector<at::Tensor>& records() const { return records_; }

 private:
  absl::Status AddTagged(const std::string& kind, const Json& node) {
    if (kind == "dict" || kind == "ordered_dict" || kind == "defaultdict" || kind == "counter") {
      pickle_.Add(Code::EMPTY_DICT).Add(Code::MARK);
      for (size_t i = 1; i < node.size(); ++i) RETURN_IF_ERROR(AddItems(node[i], 0));
      pickle_.Add(Code::SETITEMS);
    } else if (kind == "list") {
      return AddList(node, 1);
    } else if (kind == "tuple") {
      pickle_.Add(Code::MARK);
      RETURN_IF_ERROR(AddItems(node, 1));
      pickle_.Add(Code::TUPLE);
    } else if (kind == "size" || kind == "set") {
      pickle_.AddGlobal(kind == "set" ? "builtins" : "torch", kind == "set" ? "set" : "Size");
      RETURN_IF_ERROR(AddList(node, 1));
      pickle_.Add(Code::TUPLE1).Add(Code::REDUCE);
    } else if (kind == "deque") {
      pickle_.AddGlobal("collections", "deque");
      RETURN_IF_ERROR(AddList(node, 2));
      RETURN_IF_ERROR(Add(node.at(1)));
      pickle_.Add(Code::TUPLE2).Add(Code::REDUCE);
    } else if (kind == "float") {
      pickle_.AddFloat(std::stod(node.at(1).get<std::string>()));
    } else if (kind == "dtype") {
      return AddDtype(node.at(1));
    } else if (kind == "sparse") {
      return AddSparse(node);
    } else if (kind == "tensor") {
      AddTensor(WithStrides(tensors_.at(node.at(1)), node.at(3)));
    } else if (kind == "array" && node.at(2).get<bool>()) {
      // A scheduler that uses NumPy leaves such a rate, which torch.load would refuse by default.
      const at::Scalar number = tensors_.at(node.at(1)).item();
      if (number.isBoolean()) return Add(number.toBool());
      return Add(number.isFloatingPoint() ? Json(number.toDouble()) : Json(number.toLong()));
    } else {
      return BadInput("the state holds a value of the kind '", kind,
                      "'; save the optimizer from the script with torch.save");
    }
    return absl::OkStatus();
  }

  absl::Status AddItems(const Json& node, size_t first) {
    for (size_t i = first; i < node.size(); ++i) RETURN_IF_ERROR(Add(node.at(i)));
    return absl::OkStatus();
  }

  absl::Status AddList(const Json& node, size_t first) {
    pickle_.Add(Code::EMPTY_LIST).Add(Code::MARK);
    RETURN_IF_ERROR(AddItems(node, first));
    pickle_.Add(Code::APPENDS);
    return absl::OkStatus();
  }

  absl::Status AddDtype(const std::string& name) {
    // Any other name would let a checkpoint choose what the reader's pickle imports.
    for (const auto& [type, ignored] : kTypeNames) {
      if (c10::getDtypeNames(type).first != name) continue;
      pickle_.AddGlobal("torch", name);
      return absl::OkStatus();
    }
    return BadInput("the state names the unknown type ", name);
  }

  absl::Status AddSparse(const Json& node) {
    pickle_.AddGlobal("torch._utils", "_rebuild_sparse_tensor");
    pickle_.AddGlobal("torch.serialization", "_get_layout").AddString("torch.sparse_coo");
    pickle_.Add(Code::TUPLE1).Add(Code::REDUCE).Add(Code::MARK);
    // These are the indices, the values, the shape, and that the tensor is coalesced.
    RETURN_IF_ERROR(AddItems(node, 2));
    pickle_.AddInts(node.at(1).get<std::vector<int64_t>>()).Add(Code::NEWTRUE);
    pickle_.Add(Code::TUPLE).Add(Code::TUPLE2).Add(Code::REDUCE);
    return absl::OkStatus();
  }

  // A fused optimizer needs its state to be laid out like the parameter.
  static at::Tensor WithStrides(const at::Tensor& tensor, const Json& strides) {
    if (strides.is_null()) return tensor;
    return at::empty_strided(tensor.sizes(), strides.get<std::vector<int64_t>>(), tensor.options())
        .copy_(tensor);
  }

  void AddTensor(const at::Tensor& tensor) {
    const char* untyped = NameIfUntyped(tensor.scalar_type());
    pickle_.AddGlobal("torch._utils",
                      untyped != nullptr ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
    pickle_.Add(Code::MARK);

    pickle_.Add(Code::MARK).AddString("storage");
    if (untyped != nullptr) {
      pickle_.AddGlobal("torch.storage", "UntypedStorage");
    } else {
      pickle_.AddGlobal("torch", absl::StrCat(c10::toString(tensor.scalar_type()), "Storage"));
    }
    pickle_.AddString(absl::StrCat(records_.size())).AddString("cpu");
    pickle_.AddInt(tensor.numel() * (untyped != nullptr ? tensor.element_size() : 1));
    pickle_.Add(Code::TUPLE).Add(Code::BINPERSID);
    records_.push_back(tensor);

    // These are the offset, the shape, the strides, requires_grad and the hooks.
    pickle_.AddInt(0).AddInts(tensor.sizes()).AddInts(tensor.strides()).Add(Code::NEWFALSE);
    pickle_.AddGlobal("collections", "OrderedDict").Add(Code::EMPTY_TUPLE).Add(Code::REDUCE);
    if (untyped != nullptr) pickle_.AddGlobal("torch", untyped);
    pickle_.Add(Code::TUPLE).Add(Code::REDUCE);
  }

  std::map<std::string, at::Tensor> tensors_;
  Pickle pickle_;
  std::vector<at::Tensor> records_;
};

}  // namespace

absl::Status WritePtFile(const nlohmann::json& tree,
                         std::span<const checkpoint::TensorView> tensors,
                         const std::filesystem::path& output) {
  TreePickler pickler(tensors);
  RETURN_IF_ERROR(pickler.Add(tree));
  const std::string& pickle = pickler.Finish();
  return WriteFile(output, [&](ByteSink sink) {
    absl::Status status;
    caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
      if (status.ok()) status = sink({static_cast<const char*>(bytes), size});
      return size;
    });
    archive.writeRecord("data.pkl", pickle.data(), pickle.size());
    for (int key = 0; const at::Tensor& tensor : pickler.records())
      archive.writeRecord(absl::StrCat("data/", key++), tensor.const_data_ptr(), tensor.nbytes());
    archive.writeEndOfFile();
    return status;
  });
}

}  // namespace lockstep::builtin
