// An event file is a sequence of TFRecords, each holding a tensorflow.Event. The C++ writer for it
// is part of TensorFlow, and PyTorch's needs Python, so the records are framed here. So few fields
// are needed that they are written by number, with Protobuf's encoder and Abseil's CRC, which
// spares us a copy of TensorFlow's .proto files.

#include "client/output/tensorboard.h"

#include <bit>
#include <map>

#include <absl/crc/crc32c.h>
#include <absl/time/clock.h>
#include <google/protobuf/unknown_field_set.h>

#include "common/base/status.h"
#include "common/job/figures.h"
#include "common/net/protocol.h"
#include "common/os/files.h"

namespace lockstep::client {
namespace {

using Fields = google::protobuf::UnknownFieldSet;
using Scalars = std::map<std::string, double>;

// These are field numbers: of Event in the first line, and of Summary, Summary.Value and SessionLog
// in the second.
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kValue = 1, kTag = 1, kSimpleValue = 2, kSessionStatus = 1;
// This is the value SessionLog.START.
constexpr int kSessionStart = 1;

std::string Serialize(const Fields& fields) {
  std::string bytes;
  (void)fields.SerializeToString(&bytes);
  return bytes;
}

template <typename Number>
std::string BytesOf(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// Appends TFRecord's masked CRC-32C.
std::string WithChecksum(const std::string& bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return bytes + BytesOf(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

std::string Record(double time, int64_t step, int field, const std::string& content) {
  Fields event;
  event.AddFixed64(kWallTime, std::bit_cast<uint64_t>(time));
  event.AddVarint(kStep, step);
  event.AddLengthDelimited(field, content);
  const std::string bytes = Serialize(event);
  return WithChecksum(BytesOf<uint64_t>(bytes.size())) + WithChecksum(bytes);
}

std::string Summary(double time, int64_t step, const Scalars& scalars) {
  Fields summary;
  for (const auto& [tag, number] : scalars) {
    Fields value;
    value.AddLengthDelimited(kTag, tag);
    value.AddFixed32(kSimpleValue, std::bit_cast<uint32_t>(static_cast<float>(number)));
    summary.AddLengthDelimited(kValue, Serialize(value));
  }
  return Record(time, step, kSummary, Serialize(summary));
}

// Returns a record that has TensorBoard drop what it has read of the steps after `step`.
std::string Restart(double time, int64_t step) {
  Fields log;
  log.AddVarint(kSessionStatus, kSessionStart);
  return Record(time, step + 1, kSessionLog, Serialize(log));
}

std::string Encode(const v1::Event& event) {
  if (event.has_generation()) return Restart(event.time(), event.generation().step());
  const std::optional<Figures> figures = FiguresOf(event);
  return figures ? Summary(event.time(), figures->step, figures->values) : "";
}

}  // namespace

absl::StatusOr<TensorBoardWriter> TensorBoardWriter::Open(const std::filesystem::path& folder) {
  TensorBoardWriter board;
  if (folder.empty()) return board;
  RETURN_IF_ERROR(CreateFolders(folder));
  // TensorBoard reads a folder's files in the order of their names.
  const double now = UnixSeconds(absl::Now());
  board.path_ = folder / absl::StrFormat("events.out.tfevents.%.6f.lockstep", now);
  board.file_.open(board.path_, std::ios::binary);
  if (!(board.file_ << Record(now, 0, kFileVersion, "brain.Event:2") << std::flush))
    return FileError("write", board.path_);
  return board;
}

absl::Status TensorBoardWriter::Write(const v1::ReadEventsResponse& page) {
  if (!file_.is_open() || file_.fail()) return absl::OkStatus();
  for (const v1::Event& event : page.events()) file_ << Encode(event);
  return file_.flush() ? absl::OkStatus() : FileError("write", path_);
}

}  // namespace lockstep::client
