#include "coordinator/server/bounds.h"

#include <vector>

#include "common/base/status.h"

namespace lockstep::coordinator {
namespace {

namespace pb = google::protobuf;

// With this limit, the sum of a few counts cannot overflow.
constexpr int64_t kLargestCount = INT64_MAX / 8;
constexpr size_t kLongestId = 200;
constexpr size_t kLongestText = 64 << 10;
constexpr size_t kLargestRecord = 256 << 10;

absl::Status CheckFields(const pb::Message& message) {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->is_map() || field->message_type() == v1::Timeline::descriptor() ||
        field->message_type() == v1::Pulse::descriptor())
      continue;
    if (field->is_repeated()) {
      for (int i = 0; field->message_type() != nullptr && i < reflection.FieldSize(message, field);
           ++i) {
        RETURN_IF_ERROR(CheckFields(reflection.GetRepeatedMessage(message, field, i)));
      }
    } else if (field->message_type() != nullptr) {
      RETURN_IF_ERROR(CheckFields(reflection.GetMessage(message, field)));
    } else if (field->type() == pb::FieldDescriptor::TYPE_INT64) {
      const int64_t count = reflection.GetInt64(message, field);
      if (count < 0 || count > kLargestCount)
        return BadInput(field->full_name(), " is out of range");
    } else if (field->type() == pb::FieldDescriptor::TYPE_STRING &&
               reflection.GetString(message, field).size() > kLongestText) {
      return BadInput(field->full_name(), " has over ", kLongestText >> 10U, " KiB");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSize(const pb::Message& message) {
  if (message.ByteSizeLong() <= kLargestRecord) return absl::OkStatus();
  return BadInput("a ", message.GetDescriptor()->name(), " has over ", kLargestRecord >> 10U,
                  " KiB; report fewer metrics");
}

}  // namespace

absl::Status CheckBounds(const v1::AttachTrainerRequest& request) {
  if (request.trainer().size() > kLongestId)
    return BadInput("a trainer's id has at most ", kLongestId, " bytes");
  for (const v1::Event& step : request.steps()) {
    RETURN_IF_ERROR(CheckSize(step));
    RETURN_IF_ERROR(CheckFields(step));
  }
  for (const v1::LogCall& log : request.logs()) {
    RETURN_IF_ERROR(CheckSize(log));
    RETURN_IF_ERROR(CheckFields(log));
  }
  if (!request.has_status()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckSize(request.status().checkpoints().written()));
  return CheckFields(request.status());
}

}  // namespace lockstep::coordinator
