#pragma once

#include <algorithm>

#include <google/protobuf/message.h>

#include "common/base/text.h"

// Helpers for Protobuf messages.
namespace lockstep {

// Field-by-field equality, with maps in any order. Unlike ==, it holds NaN equal to itself.
bool Same(const google::protobuf::Message& a, const google::protobuf::Message& b);
// Bytes that are equal exactly if the messages are the Same().
std::string SortedBytes(const google::protobuf::Message& message);

// The set fields of `message` by dotted name, such as {"optimizer.lr", "0.001"}.
JobFingerprint Flatten(const google::protobuf::Message& message);

template <typename Repeated, typename Predicate>
void EraseIf(Repeated& field, Predicate predicate) {
  field.erase(std::remove_if(field.begin(), field.end(), predicate), field.end());
}

}  // namespace lockstep
