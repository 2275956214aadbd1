#include "worker/builtin/models.h"

#include <utility>

#include <absl/strings/str_join.h>
#include <c10/util/accumulate.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include "common/base/status.h"

namespace lockstep::builtin {
namespace {

namespace nn = torch::nn;

// Layers of one type, named as in Python's ModuleList.
template <typename Layer>
class Layers final : public nn::Module {
 public:
  void Add(Layer layer) {
    items_.push_back(register_module(std::to_string(items_.size()), std::move(layer)));
  }
  size_t size() const { return items_.size(); }
  auto& operator[](size_t index) { return *items_[index]; }

 private:
  std::vector<decltype(std::declval<nn::Module>().register_module("", std::declval<Layer>()))>
      items_;
};

// Implements both the mlp and the cnn, which is an mlp behind convolutions.
class Classifier final : public Network {
 public:
  // For a cnn, `shape` is channels, height and width.
  Classifier(const v1::ModelSpec& spec, std::vector<int64_t> shape)
      : input_shape_(shape), dropout_(spec.dropout()) {
    input_shape_.insert(input_shape_.begin(), -1);
    for (const int64_t channels : spec.channels()) {
      nn::Conv2d convolution(nn::Conv2dOptions(shape[0], channels, 3).padding(1));
      // Both oneDNN and cuDNN would otherwise convert to this layout and back in every call.
      convolution->weight.set_data(convolution->weight.detach().to(at::TensorOptions(), false, true,
                                                                   at::MemoryFormat::ChannelsLast));
      convs_->Add(convolution);
      if (spec.batch_norm()) conv_norms_->Add(nn::BatchNorm2d(channels));
      shape = {channels, shape[1] / 2, shape[2] / 2};
    }
    int64_t features = c10::multiply_integers(shape);
    for (const int64_t width : spec.hidden()) {
      hidden_->Add(nn::Linear(features, width));
      features = width;
      if (spec.batch_norm() && spec.channels().empty()) hidden_norms_->Add(nn::BatchNorm1d(width));
    }
    head_ = register_module("head", nn::Linear(features, spec.classes()));
  }

  at::Tensor Forward(at::Tensor x) override {
    x = x.view(input_shape_);
    for (size_t i = 0; i < convs_->size(); ++i) {
      x = (*convs_)[i].forward(x);
      if (conv_norms_->size() > 0) x = (*conv_norms_)[i].forward(x);
      // Pooling and ReLU commute, and in this order ReLU has a quarter of the work.
      x = at::max_pool2d(x, 2).relu();
    }
    x = x.flatten(1);
    for (size_t i = 0; i < hidden_->size(); ++i) {
      x = (*hidden_)[i].forward(x);
      if (hidden_norms_->size() > 0) x = (*hidden_norms_)[i].forward(x);
      x = at::dropout(x.relu(), dropout_, is_training());
    }
    return head_->forward(x);
  }

 private:
  template <typename Layer>
  std::shared_ptr<Layers<Layer>> NewLayers(const char* name) {
    return register_module(name, std::make_shared<Layers<Layer>>());
  }

  std::vector<int64_t> input_shape_;
  const double dropout_;
  // The layers are registered in the order of their use, which the gradient buckets follow.
  std::shared_ptr<Layers<nn::Conv2d>> convs_ = NewLayers<nn::Conv2d>("convs");
  std::shared_ptr<Layers<nn::BatchNorm2d>> conv_norms_ = NewLayers<nn::BatchNorm2d>("conv_norms");
  std::shared_ptr<Layers<nn::BatchNorm1d>> hidden_norms_ =
      NewLayers<nn::BatchNorm1d>("hidden_norms");
  std::shared_ptr<Layers<nn::Linear>> hidden_ = NewLayers<nn::Linear>("hidden");
  nn::Linear head_{nullptr};
};

// A pre-norm transformer layer with causal attention.
class Block final : public nn::Module {
 public:
  explicit Block(const v1::ModelSpec& spec)
      : heads_(spec.heads()),
        dropout_(spec.dropout()),
        norm1_(register_module("norm1", nn::LayerNorm(std::vector{spec.width()}))),
        qkv_(register_module("qkv", nn::Linear(spec.width(), 3 * spec.width()))),
        proj_(register_module("proj", nn::Linear(spec.width(), spec.width()))),
        norm2_(register_module("norm2", nn::LayerNorm(std::vector{spec.width()}))),
        up_(register_module("up", nn::Linear(spec.width(), 4 * spec.width()))),
        down_(register_module("down", nn::Linear(4 * spec.width(), spec.width()))) {}

  at::Tensor Forward(at::Tensor x) {
    const std::vector<at::Tensor> qkv =
        qkv_(norm1_(x)).view({x.size(0), x.size(1), 3, heads_, -1}).unbind(2);
    const at::Tensor attended =
        at::scaled_dot_product_attention(qkv[0].transpose(1, 2), qkv[1].transpose(1, 2),
                                         qkv[2].transpose(1, 2), {}, 0, /*is_causal=*/true);
    x = x +
        at::dropout(proj_(attended.transpose(1, 2).reshape(x.sizes())), dropout_, is_training());
    return x + at::dropout(down_(at::gelu(up_(norm2_(x)))), dropout_, is_training());
  }

 private:
  const int64_t heads_;
  const double dropout_;
  nn::LayerNorm norm1_;
  nn::Linear qkv_;
  nn::Linear proj_;
  nn::LayerNorm norm2_;
  nn::Linear up_;
  nn::Linear down_;
};

class Gpt final : public Network {
 public:
  explicit Gpt(const v1::ModelSpec& spec)
      : tokens_(register_module("tokens", nn::Embedding(VocabSize(spec), spec.width()))),
        positions_(register_module("positions", nn::Embedding(spec.context(), spec.width()))),
        blocks_(register_module("blocks", std::make_shared<Layers<std::shared_ptr<Block>>>())) {
    for (int64_t i = 0; i < spec.layers(); ++i) blocks_->Add(std::make_shared<Block>(spec));
    norm_ = register_module("norm", nn::LayerNorm(std::vector{spec.width()}));
    head_ = register_module("head", nn::Linear(spec.width(), VocabSize(spec)));
  }

  at::Tensor Forward(at::Tensor inputs) override {
    at::Tensor x = tokens_(inputs) + positions_->weight;
    for (size_t i = 0; i < blocks_->size(); ++i) x = (*blocks_)[i].Forward(x);
    return head_(norm_(x));
  }

 private:
  nn::Embedding tokens_;
  nn::Embedding positions_;
  std::shared_ptr<Layers<std::shared_ptr<Block>>> blocks_;
  nn::LayerNorm norm_{nullptr};
  nn::Linear head_{nullptr};
};

}  // namespace

absl::StatusOr<std::shared_ptr<Network>> MakeNetwork(const v1::ModelSpec& spec,
                                                     std::vector<int64_t> sample_shape) {
  if (spec.kind() == "gpt") return std::make_shared<Gpt>(spec);
  if (spec.kind() == "mlp") {
    return std::make_shared<Classifier>(spec, std::vector{c10::multiply_integers(sample_shape)});
  }

  const std::string given = absl::StrJoin(sample_shape, "x");
  if (sample_shape.size() == 2) sample_shape.insert(sample_shape.begin(), 1);
  if (sample_shape.size() != 3) {
    return BadInput(
        "a cnn takes samples of height x width or channels x height x width, but these have the "
        "shape [",
        given, "]; reshape the inputs, or use an mlp");
  }
  int64_t side = std::min(sample_shape[1], sample_shape[2]);
  for (int i = 0; i < spec.channels_size(); ++i) side /= 2;
  if (side == 0) {
    return BadInput("samples of ", given, " are too small to be halved by ", spec.channels_size(),
                    " convolutions; shorten model.channels, or set data.channels_last if the "
                    "channels are last");
  }
  return std::make_shared<Classifier>(spec, std::move(sample_shape));
}

}  // namespace lockstep::builtin
