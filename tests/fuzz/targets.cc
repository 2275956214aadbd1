#include "tests/fuzz/targets.h"

#include <fstream>

#include <absl/base/no_destructor.h>
#include <absl/log/check.h>
#include <absl/strings/match.h>

#include "checkpoint/store.h"
#include "client/job/job_file.h"
#include "common/base/hash.h"
#include "common/base/messages.h"
#include "common/job/job_spec.h"
#include "common/os/files.h"
#include "worker/builtin/array.h"

namespace lockstep::fuzz {
namespace {

namespace fs = std::filesystem;
using std::string_literals::operator""s;

// Writes a file into a folder that lasts as long as the process.
fs::path WriteInput(const std::string& name, std::string_view bytes) {
  struct Folder {
    ~Folder() { fs::remove_all(path); }
    fs::path path = MakeTemporaryFolder("lockstep-fuzz-").value();
  };
  static const Folder folder;
  std::ofstream(folder.path / name, std::ios::binary) << bytes;
  return folder.path / name;
}

// Checks that an error is one line that names the file, and that an accepted job is complete and
// survives serialization.
bool ReadJobFile(std::string_view bytes) {
  const fs::path file = WriteInput("job.yaml", bytes);
  const absl::StatusOr<v1::JobSpec> spec = client::LoadJobFile(file, {});
  if (!spec.ok()) {
    const std::string_view message = spec.status().message();
    CHECK(message.starts_with(file.string()) && !absl::StrContains(message, '\n')) << message;
    return false;
  }
  v1::JobSpec sent;
  CHECK(sent.ParseFromString(spec->SerializeAsString()));
  CHECK(!CompleteJobSpec(sent) && Same(sent, *spec));
  return true;
}

// Checks that an array's shape accounts for its bytes exactly, and that all of them can be read.
bool ReadData(std::string_view bytes) {
  const fs::path file = WriteInput("data", bytes);
  const absl::StatusOr<builtin::Array> array = builtin::ReadArray(file);
  if (!array.ok()) {
    CHECK(absl::StrContains(array.status().message(), file.string())) << array.status();
    return false;
  }
  CHECK_EQ(checkpoint::ByteSize(array->dtype, array->shape).value(), array->data.bytes.size());
  CHECK(!array->data.bytes.empty() && !Hasher().Add(array->data.bytes).Hex().empty());
  return true;
}

// Uses the bytes as a manifest, or else as a tensor file whose checksum is right. Checks that any
// error counts as damage, and that every tensor lies within its file.
bool ReadCheckpoint(std::string_view bytes) {
  const absl::StatusOr<checkpoint::Manifest> given = checkpoint::DecodeManifest(bytes);
  checkpoint::Manifest manifest = given.value_or(checkpoint::Manifest());
  if (!given.ok())
    manifest.files[checkpoint::kModelFile] = {bytes.size(), Hasher().Add(bytes).Hex()};
  WriteInput(checkpoint::kModelFile, bytes);
  const auto read =
      checkpoint::Read(WriteInput("manifest.json", EncodeManifest(manifest)).parent_path());
  if (!read.ok()) {
    CHECK(checkpoint::IsDamage(read.status())) << read.status();
    return given.ok();
  }
  const std::string_view file = read->files.at(checkpoint::kModelFile).bytes;
  for (const checkpoint::TensorView& tensor : read->parts.at(checkpoint::kModelPart)) {
    CHECK_EQ(checkpoint::ByteSize(tensor.dtype, tensor.shape).value(), tensor.bytes.size());
    CHECK(tensor.bytes.empty() ||
          (tensor.bytes.begin() >= file.begin() && tensor.bytes.end() <= file.end()));
  }
  return true;
}

std::string Npy(const std::string& header, size_t bytes) {
  return "\x93NUMPY\x01\x00"s + static_cast<char>(header.size()) + '\0' + header +
         std::string(bytes, '\1');
}

std::map<std::string, Target> MakeTargets() {
  const std::vector<checkpoint::TensorView> tensors{
      {"w", "F32", {2, 1}}, {"none", "I64", {0}}, {"b", "U8", {}}};
  const checkpoint::Manifest manifest{.step = 7,
                                      .definition = {{"seed", "1"}},
                                      .tags = {"best"},
                                      .files = {{checkpoint::kModelFile, {9, "0"}}}};
  return {
      {"job_file",
       {ReadJobFile,
        {"name: a\nmodel: {kind: cnn, channels: [8, 16]}\ndata:\n  train: {inputs: x, targets: "
         "~/y}\noptimizer: {kind: sgd, lr: 1e-3}\n"
         "global_batch: 128\nmicro_batch: 32\nepochs: 3\nworkers: {min: 1, max: 4}\ninit_from: "
         "../old\n",
         "command: [python, 'train.py']\npriority: -3\ndevice: cuda\nlabels: &l {zone: a}\nenv: "
         "*l\nworkers:\n  sizes: [2, 4]\n  per_node: 2\n"
         "checkpoint: {dir: 's3://bucket/a', keep: 2}\n",
         "model: {kind: gpt, heads: 2, width: 8}\ndata: {train: {text: t}}\nglobal_batch: "
         "8\nmax_steps: 6e5\nschedule: {kind: cosine, warmup_steps: 10}\n"}}},
      {"data",
       {ReadData,
        {"\0\0\x08\x02\0\0\0\x02\0\0\0\x03uvwxyz"s, "\0\0\x0d\x01\0\0\0\x02stuvwxyz"s,
         Npy("{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }\n", 24),
         Npy("{'descr': '>i8', 'fortran_order': True, 'shape': (2,), }\n", 16),
         "\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x63\x60\xe0\x60\x64\x60\x60\x60\x4c\x04\x00\xe3\xe9\x14\x3d\x09\x00\x00\x00"s,
         // This is a .npz file with one array of two bytes.
         "PK\003\004\024\000\000\000\000\000\000\000!\000\204(\350\025(\000\000\000(\000\000\000\005\000\000\000a.npy\223NUMPY\001\000\034\000{'descr':'|u1','shape':(2,)}xyPK\001\002\024\003\024\000\000\000\000\000\000\000!\000\204(\350\025(\000\000\000(\000\000\000\005\000\000\000\000\000\000\000\000\000\000\000\200\001\000\000\000\000a.npyPK\005\006\000\000\000\000\001\000\001\0003\000\000\000K\000\000\000\000\000"s}}},
      {"checkpoint",
       {ReadCheckpoint,
        {checkpoint::EncodeHeader(tensors) + "123456789", EncodeManifest(manifest)}}},
      {"rpc", RpcTarget()}};
}

}  // namespace

const std::map<std::string, Target>& Targets() {
  static const absl::NoDestructor targets(MakeTargets());
  return *targets;
}

}  // namespace lockstep::fuzz
