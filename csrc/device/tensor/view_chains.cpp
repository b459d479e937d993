#include "device/tensor/view_chains.h"

#include <torch/csrc/autograd/variable.h>

#include <mutex>

namespace lazuli {
namespace {

using torch::autograd::ViewFunc;
using torch::autograd::ViewInfo;

// Makes one view of a storage from another.
class Restride final : public ViewFunc {
 public:
  Restride(const at::Tensor& from, const at::Tensor& to)
      : sizes_(to.sizes()), strides_(to.strides()), offset_(to.storage_offset() - from.storage_offset()) {}

  at::Tensor operator()(const at::Tensor& from) const override {
    return from.as_strided(sizes_, strides_, from.storage_offset() + offset_);
  }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>> /*symints*/,
                                          std::optional<std::vector<at::Tensor>> /*tensors*/) const override {
    return std::make_unique<Restride>(*this);
  }

 private:
  c10::DimVector sizes_, strides_;
  int64_t offset_;
};

void shorten(ViewInfo& info, const at::Tensor& view) {
  // PyTorch does not export the class.
  const ViewFunc* function = info.view_fn_.get();
  if (function == nullptr || !std::string_view(typeid(*function).name()).ends_with("ChainedViewFuncE")) return;
  const at::Tensor& base = info.base_;
  if (base.key_set() != view.key_set() || base.dtype() != view.dtype() || !base.is_alias_of(view)) return;
  info.view_fn_ = std::make_unique<Restride>(base, view);
  info.rev_view_fn_ = Restride(view, base);
}

}  // namespace

void shorten_view_chain(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_view_autograd_meta(tensor);
  if (meta == nullptr) return;
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (meta->has_bw_view()) shorten(const_cast<ViewInfo&>(meta->get_backward_view()), tensor);
  if (meta->has_fw_view()) shorten(const_cast<ViewInfo&>(meta->get_forward_view()), tensor);
}

}  // namespace lazuli
