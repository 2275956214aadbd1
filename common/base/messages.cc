#include "common/base/messages.h"

#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>

namespace lockstep {
namespace {

namespace pb = google::protobuf;

// Returns item `index` of a repeated field as text, or a singular field if `index` is -1.
std::string ValueText(const pb::Message& message, const pb::FieldDescriptor& field, int index) {
  const pb::Reflection& reflection = *message.GetReflection();
  if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_STRING) {
    return index < 0 ? reflection.GetString(message, &field)
                     : reflection.GetRepeatedString(message, &field, index);
  }
  std::string text;
  pb::TextFormat::PrintFieldValueToString(message, &field, index, &text);
  return text;
}

}  // namespace

std::string SortedBytes(const pb::Message& message) {
  std::string bytes;
  {
    pb::io::StringOutputStream stream(&bytes);
    pb::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    (void)message.SerializeToCodedStream(&coded);  // Writing to a string cannot fail.
  }
  return bytes;
}

bool Same(const pb::Message& a, const pb::Message& b) { return SortedBytes(a) == SortedBytes(b); }

std::map<std::string, std::string> Flatten(const pb::Message& message) {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  std::map<std::string, std::string> values;
  for (const pb::FieldDescriptor* field : fields) {
    const std::string name(field->name());
    if (field->is_repeated()) {
      std::vector<std::string> items(reflection.FieldSize(message, field));
      for (int i = 0; std::string& item : items) item = ValueText(message, *field, i++);
      values[name] = absl::StrCat("[", absl::StrJoin(items, ", "), "]");
    } else if (field->message_type() != nullptr) {
      for (auto& [inner, value] : Flatten(reflection.GetMessage(message, field))) {
        values[absl::StrCat(name, ".", inner)] = std::move(value);
      }
    } else {
      values[name] = ValueText(message, *field, -1);
    }
  }
  return values;
}

}  // namespace lockstep
