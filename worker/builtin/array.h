#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// Reads data files. A file's contents decide its format, not its name. Errors name the file.
namespace lockstep::builtin {

// A file's contents. They are mapped, so that a node's trainers share them, unless they had to be
// decompressed.
struct Contents {
  // Returns a short hash that tells files apart, without reading all of a large one.
  std::string Fingerprint() const;

  std::string_view bytes;
  // Keeps `bytes` alive.
  std::shared_ptr<const void> owner;
};

// Reads a file, and unpacks gzip. Of a .npz file it returns the only array, or the one that the
// path "FILE.npz/NAME" names. It returns an error for formats that hold their data in some other
// way, such as Parquet.
absl::StatusOr<Contents> ReadContents(const std::filesystem::path& path);

// An array with at least one dimension and one element, in this machine's byte order.
struct Array {
  // The type is spelt as in safetensors: "U8", "F32" and so on.
  std::string dtype;
  std::vector<int64_t> shape;
  // True if the first index changes fastest.
  bool column_major = false;
  Contents data;
};

bool IsNpy(const Contents& contents);

// Parses `contents`, which are those of the IDX, .npy or .npz file `path`.
absl::StatusOr<Array> ToArray(Contents contents, const std::filesystem::path& path);
absl::StatusOr<Array> ReadArray(const std::filesystem::path& path);

}  // namespace lockstep::builtin
