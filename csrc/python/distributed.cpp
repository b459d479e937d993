// Binds shardings, collectives and the address that servers listen on.
#include "device/ops/collectives.h"
#include "device/tensor/sharding.h"
#include "graph/exec/executor.h"
#include "graph/exec/program.h"
#include "python/bindings.h"
#include "runtime/cpu/host.h"
#include "runtime/cpu/patched_imports.h"

namespace lazuli {
namespace {

using graph::Resharding;
using hlo::Ints;
using hlo::Sharding;

constexpr auto kNeverFreed = py::return_value_policy::reference;

void bind_shardings(py::module_& m) {
  py::class_<Sharding, std::unique_ptr<Sharding, py::nodelete>>(m, "Sharding")
      .def_static("of", py::overload_cast<const Ints&, const Ints&, const std::vector<Ints>&>(Sharding::of),
                  kNeverFreed)
      .def_static("unmarked", Sharding::unmarked, kNeverFreed)
      .def("ways", &Sharding::ways)
      .def("is_split", &Sharding::is_split)
      .def("hlo", &Sharding::hlo)
      .def("tiles", [](const Sharding& sharding, const Ints& sizes) {
        std::vector<std::pair<Ints, Ints>> tiles;
        for (int64_t device = 0; device < runtime::devices().count(); ++device) {
          hlo::Tile tile = sharding.tile({hlo::DType::F32, sizes}, device);
          tiles.emplace_back(tile.starts, tile.sizes);
        }
        return tiles;
      });
  py::enum_<Resharding::Kind>(m, "Resharding")
      .value("constrain", Resharding::Kind::Constrain)
      .value("to_local", Resharding::Kind::ToLocal)
      .value("to_global", Resharding::Kind::ToGlobal)
      .value("sum_to_global", Resharding::Kind::SumToGlobal);
  m.def("sharding_of", sharding_of, kNeverFreed);
  m.def("computed_sharding", computed_sharding, kNeverFreed);
  m.def("_get_xla_sharding_spec", [](const at::Tensor& tensor) { return sharding_of(tensor)->hlo(); });
  m.def("mark_sharding", mark_sharding, py::arg(), py::arg().none(false));
  m.def("resharded", [](const at::Tensor& tensor, Resharding::Kind kind, const Sharding& sharding) {
    return resharded(tensor, {kind, &sharding});
  });
  m.def("download_shard", download_shard);
  m.def("from_shards", [](const Tensors& shards, const Ints& sizes, const Sharding& sharding) {
    return from_shards(shards, sizes, &sharding);
  });
}

}  // namespace

void bind_distributed(py::module_& m) {
  bind_shardings(m);
  m.def("device_processes", [] { return runtime::devices().processes; });
  m.def("local_devices", [] { return runtime::devices().local; });
  m.def("compile_pending", [] {
    std::shared_ptr<const graph::Program> program = graph::compile_pending();
    TORCH_CHECK(program, "there is no pending work to compile");
    runtime::Executable::Memory memory = program->executable.memory();
    return std::tuple(program->executable.text(), memory.arguments, memory.allocated);
  });
  m.def("collective", [](const std::string& name, const at::Tensor& tensor, const Ints& group, int64_t world,
                         const std::optional<std::variant<std::string, Ints>>& option) {
    std::vector<c10::IValue> options;
    if (option) std::visit([&](const auto& value) { options.emplace_back(value); }, *option);
    return record_collective(name, tensor, group, world, options);
  });
  m.def("launch_collectives", [](std::string_view cause) {
    if (const graph::ScopePtr& scope = graph::ActiveScope::current())
      throw graph::NoValue(hlo::str(scope->name, " is only recorded, but waits for other processes, at ", cause));
    graph::launch_collectives(cause);
  });
  m.def("with_batch_scheduling", [](const py::function& start) {
    py::object made;
    runtime::with_batch_scheduling([&] { made = start(); });
    return made;
  });
  m.def("confine_servers_to", runtime::confine_servers_to);
}

}  // namespace lazuli
