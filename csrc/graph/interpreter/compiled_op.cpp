#include "graph/interpreter/compiled_op.h"

#include <algorithm>

#include "graph/aten/aten_array.h"
#include "graph/aten/memo.h"
#include "graph/emit/module.h"

namespace lazuli::graph {
namespace {

class CompiledOp {
 public:
  explicit CompiledOp(SignaturePtr signature) : signature_(std::move(signature)), module_(emit(signature_)) {}

  Tensors operator()(const Tensors& operands, c10::Device device) const {
    std::vector<runtime::BufferPtr> buffers;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Type& type = signature_->operands[i].type;
      at::Tensor dense = operands[i].to(scalar_type_of(type.dtype)).contiguous();
      buffers.push_back(dense.is_cpu() ? runtime::upload(type, dense.data_ptr())
                                       : runtime::adopt(type, {std::make_shared<at::Tensor>(dense), dense.data_ptr()},
                                                        {}, dense.device()));
    }
    buffers = executable_.execute(executable_.prepare(std::move(buffers)), {});
    for (const Failure& failure : module_.interface.failed_checks(*buffers[module_.interface.checks_position]))
      std::rethrow_exception(failure.error);
    auto next = buffers.begin();
    return hlo::map_vector(signature_->results, [&](const auto& result) {
      return result ? AtenArray(std::move(*next++), device).tensor() : at::Tensor();
    });
  }

 private:
  static Module emit(const SignaturePtr& signature) {
    Graph graph;
    graph.inputs.resize(signature->operands.size());
    graph.instructions.push_back({signature, 0, 0, 0, nullptr});
    for (int i = 0; i < std::ssize(graph.inputs); ++i) graph.operands.push_back(~i);
    for (; graph.result_count < std::ssize(signature->results); ++graph.result_count) {
      if (signature->results[graph.result_count]) graph.outputs.push_back(graph.result_count);
    }
    Settings plain;
    plain.builtin_kernels = false;
    return emit_to_run(graph, {false}, plain, false);
  }

  SignaturePtr signature_;
  Module module_;
  runtime::Executable executable_{std::move(module_.stablehlo), module_.interface.results, module_.interface.placement};
};

template <typename MakeSignature>
std::shared_ptr<const CompiledOp> compiled(const Key& key, MakeSignature make_signature) {
  static auto& memo = *new Memo<CompiledOp>(64);  // Each holds memory maps, of which a process has few.
  return memo.get(key, [&] {
    runtime::start_client();
    Timer timer("SingleOpCompileTime", "xla::compile one op");
    return std::make_shared<CompiledOp>(make_signature());
  });
}

// The same op on vectors of this length, whatever its shape. Its scalar operands stay scalars.
std::shared_ptr<const CompiledOp> compiled_for_chunks(const Signature& signature, int64_t length) {
  auto flat = std::make_shared<Signature>(signature);
  Key key;
  key.add_text(signature.schema);
  key.add({length, static_cast<int64_t>(signature.promoted)});
  for (const Argument& argument : signature.arguments) {
    if (!std::holds_alternative<hlo::Ints>(argument.constant)) key.add_text(to_mlir(argument.constant));
    key.add(hlo::Ints(argument.operands.begin(), argument.operands.end()));
  }
  auto flatten = [&](Geometry& geometry, bool scalar) {
    if (!scalar) geometry = Geometry::contiguous({geometry.type.dtype, {length}});
    key.add({static_cast<int64_t>(geometry.type.dtype), scalar});
  };
  for (Geometry& operand : flat->operands) flatten(operand, operand.type.rank() == 0);
  for (std::optional<Geometry>& result : flat->results) flatten(*result, false);
  return compiled(key, [&] { return flat; });
}

// Element n of a draw is the first of one whose key is n increments greater. So one program serves every shape.
Tensors draw_in_chunks(const Signature& signature, Tensors operands, c10::Device device) {
  constexpr int64_t kShortChunk = 1 << 10;
  constexpr int64_t kLongChunk = 1 << 16;
  constexpr int64_t kDeviceChunk = 1 << 22;  // There a launch takes longer than the draws of a long chunk.
  const Type& type = signature.results[0]->type;
  int64_t length = type.numel() <= 4 * kShortChunk ? kShortChunk : kLongChunk;
  if (!device.is_cpu() && type.numel() > 4 * kLongChunk) length = kDeviceChunk;
  std::shared_ptr<const CompiledOp> op = compiled_for_chunks(signature, length);
  for (at::Tensor& operand : operands) {
    if (operand.dim() > 0) operand = operand.expand(type.shape).reshape(-1);
  }
  Tensors results = hlo::map_vector(
      signature.results, [&](const auto& each) { return allocate(Geometry::contiguous(each->type), device); });
  for (int64_t first = 0; first < type.numel(); first += length) {
    int64_t count = std::min(length, type.numel() - first);
    Tensors chunk = operands;
    for (size_t i = 0; i < chunk.size(); ++i) {
      if (i >= signature.visible_operands) {
        chunk[i] = chunk[i].add(static_cast<int64_t>(first * lowering::kRandomIncrement));
      } else if (chunk[i].dim() > 0) {  // The padding repeats an element, so that it passes the same checks.
        chunk[i] = operands[i].narrow(0, first, 1).expand(length).clone(at::MemoryFormat::Contiguous);
        chunk[i].narrow(0, 0, count).copy_(operands[i].narrow(0, first, count));
      }
    }
    Tensors drawn = (*op)(chunk, device);
    for (size_t i = 0; i < drawn.size(); ++i)
      results[i].view(-1).narrow(0, first, count).copy_(drawn[i].narrow(0, 0, count));
  }
  return results;
}

}  // namespace

Tensors run_compiled_op(const SignaturePtr& signature, const Tensors& operands, c10::Device device) {
  if (signature->draws() && lowering::draws_elementwise(signature->op))
    return draw_in_chunks(*signature, operands, device);
  Key key;
  key.add(static_cast<int64_t>(signature->id));
  return (*compiled(key, [&] { return signature; }))(operands, device);
}

bool can_compile(const Signature& signature) {
  runtime::start_client();
  try {
    CompiledOp trial(std::make_shared<Signature>(signature));
  } catch (const runtime::Error&) {
    return false;
  }
  return true;
}

}  // namespace lazuli::graph
