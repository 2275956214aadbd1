#pragma once

// libtorch contains Gloo but ships none of its headers, though ProcessGroupGloo.hpp includes five
// of them. Headers from a separate Gloo package would have to match the revision inside each
// PyTorch build, and would add a dependency only to parse that one file.
//
// ProcessGroupGloo.hpp holds Gloo's types only through pointers, so these declarations stand in for
// all five headers, and the other four files here just include this one. They do not match the real
// layouts: nothing may be called through them, and only gloo.cc may see them.

#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): these are Gloo's names.
namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {

class Device;

class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};

}  // namespace transport

namespace rendezvous {

class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};

}  // namespace rendezvous
}  // namespace gloo
// NOLINTEND(readability-identifier-naming)
