#pragma once

#include <algorithm>
#include <map>
#include <string>

#include <google/protobuf/message.h>

#include "common/base/text.h"

// These helpers compare and edit Protobuf messages of any type.
namespace lockstep {

// Returns whether all fields are equal, with maps in any order. Unlike ==, it holds NaN equal to
// itself.
bool Same(const google::protobuf::Message& a, const google::protobuf::Message& b);
// Returns bytes that are equal for two messages exactly if they are the Same().
std::string SortedBytes(const google::protobuf::Message& message);

// Returns the set fields of `message` by dotted name, such as {"optimizer.lr", "0.001"}.
std::map<std::string, std::string> Flatten(const google::protobuf::Message& message);

// Does for a repeated field what std::erase_if does for a vector.
template <typename Repeated, typename Predicate>
void EraseIf(Repeated& field, Predicate predicate) {
  field.erase(std::remove_if(field.begin(), field.end(), predicate), field.end());
}

}  // namespace lockstep
