// A PyTorch device, `privateuseone`, that stands in for CUDA beside the CPU's plugin. Its kernels are the CPU's, but it
// refuses to mix devices as CUDA does, and counts the reads of its values and the kernels that get bad data.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <set>

extern "C" {
int64_t host_reads = 0;
int64_t failed_kernels = 0;
int64_t kernels_run = 0;
}

namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

class Guard final : public c10::impl::NoOpDeviceGuardImpl<kType> {
 public:
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return getDevice(); }
  c10::Stream getDefaultStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
};

void relabel(const at::Tensor& tensor, c10::Device device) {
  const c10::Storage& storage = tensor.storage();
  storage.mutable_data_ptr().unsafe_set_device(device);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->_change_backend_component_keys(device);
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().has_storage()) tensors.push_back(value.toTensor());
    if (value.isList()) std::ranges::copy(tensors_in(value.toListRef()), std::back_inserter(tensors));
  }
  return tensors;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> kReads{"aten::_local_scalar_dense", "aten::nonzero", "aten::equal",
                                            "aten::masked_select", "aten::_unique2"};
  const std::string& name = op.operator_name().name;
  size_t first = stack->size() - op.schema().arguments().size();
  std::vector<at::Tensor> own;
  std::vector<at::Tensor> on_host;
  for (const at::Tensor& tensor : tensors_in(c10::ArrayRef(*stack).slice(first)))
    (tensor.is_cpu() ? on_host : own).push_back(tensor);
  bool is_copy = name == "aten::copy_";
  TORCH_CHECK(is_copy || std::ranges::all_of(on_host, [](const at::Tensor& each) { return each.dim() == 0; }),
              "expected all tensors of ", name, " to be on the same device, but found one on the CPU");
  host_reads += kReads.contains(name) || (is_copy && (*stack)[first].toTensor().is_cpu()) ? 1 : 0;
  ++kernels_run;

  std::replace_if(stack->begin() + static_cast<int64_t>(first), stack->end(), std::mem_fn(&c10::IValue::isDevice),
                  c10::Device(at::kCPU));
  for (const at::Tensor& tensor : own) relabel(tensor, at::kCPU);
  if (name == "aten::set_" && (*stack)[first + 1].isStorage())  // It becomes the first tensor's.
    (*stack)[first + 1].toStorage().mutable_data_ptr().unsafe_set_device(at::kCPU);
  auto restore = c10::make_scope_exit([&] {
    for (const at::Tensor& tensor : own) relabel(tensor, {kType, 0});
  });
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    for (const char* words :
         {"out of", "ZeroDivision", "between 0 and 1", "offsets", "Number of elements", "max index"})
      failed_kernels += error.msg().find(words) != std::string::npos ? 1 : 0;
    throw;
  }
  if (!is_copy) std::ranges::copy(tensors_in(c10::ArrayRef(*stack).slice(first)), std::back_inserter(own));
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  // These have one kernel for all devices, which chooses by the device.
  const std::set<std::string> choosing{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.name.starts_with("aten::") &&
        (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || choosing.contains(name.name)))
      m.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace
