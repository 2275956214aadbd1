#include "worker/collective/store.h"

#include <utility>

namespace lockstep::collective {
namespace {

class PrefixStore final : public Store {
 public:
  PrefixStore(std::string prefix, std::shared_ptr<Store> store)
      : prefix_(std::move(prefix)), store_(std::move(store)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return store_->Set(prefix_ + key, value);
  }
  absl::StatusOr<std::vector<std::string>> Get(const std::vector<std::string>& keys,
                                               absl::Duration timeout) override {
    std::vector<std::string> prefixed = keys;
    for (std::string& key : prefixed) key.insert(0, prefix_);
    return store_->Get(prefixed, timeout);
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    return store_->Add(prefix_ + key, amount);
  }
  void Cancel() override { store_->Cancel(); }

 private:
  const std::string prefix_;
  const std::shared_ptr<Store> store_;
};

}  // namespace

std::shared_ptr<Store> WithPrefix(std::string prefix, std::shared_ptr<Store> store) {
  return std::make_shared<PrefixStore>(std::move(prefix), std::move(store));
}

}  // namespace lockstep::collective
