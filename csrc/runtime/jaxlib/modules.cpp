// Work on StableHLO modules that needs no client.
#include "runtime/jaxlib/client.h"
#include "stablehlo/movement.h"

namespace lazuli::runtime {
namespace {

py::object parse(const std::string& stablehlo) {
  py::module_ ir = jaxlib("mlir.ir");
  py::object registry = ir.attr("DialectRegistry")();
  jaxlib("mlir._mlir_libs._jax_mlir_ext").attr("register_dialects")(registry);
  py::object context = ir.attr("Context")();
  context.attr("append_dialect_registry")(registry);
  context.attr("load_all_available_dialects")();
  jaxlib("mlir.dialects.stablehlo").attr("register_dialect")(context);
  jaxlib("mlir.dialects.chlo").attr("register_dialect")(context);
  jaxlib("mlir.dialects.sdy").attr("register_dialect")(context);
  if (stablehlo.starts_with("ML\xEFR")) {  // Bytecode.
    return jaxlib("mlir.dialects.stablehlo").attr("deserialize_portable_artifact")(context, py::bytes(stablehlo));
  }
  return ir.attr("Module").attr("parse")(stablehlo, context);
}

// Turns the regions of one of MLIR's functions into ours.
class Reader {
 public:
  explicit Reader(bool needs_safeguards) : needs_safeguards_(needs_safeguards) {}

  hlo::Block block_of(py::handle region) {
    py::object theirs = region.attr("blocks")[py::int_(0)];
    hlo::Block block;
    block.arguments = values_of(theirs.attr("arguments"));
    for (py::handle op : theirs.attr("operations")) block.ops.push_back(op_of(op.attr("operation")));
    block.results = std::move(block.ops.back().operands);
    block.terminator = std::move(block.ops.back().name);
    block.ops.pop_back();
    return block;
  }

 private:
  hlo::Op op_of(const py::object& theirs) {
    hlo::Op op{theirs.attr("name").cast<std::string>(), values_of(theirs.attr("operands")),
               values_of(theirs.attr("results"))};
    py::object attributes = theirs.attr("attributes");
    op.attributes = hlo::join(hlo::range(0, static_cast<int64_t>(py::len(attributes))), [&](int64_t i) {
      py::object entry = attributes[py::int_(i)];
      return hlo::quote(entry.attr("name").cast<std::string>()) + " = " + std::string(py::str(entry.attr("attr")));
    });
    for (py::handle region : theirs.attr("regions")) op.regions.push_back(block_of(region));
    if (op.name == "stablehlo.dot_general") {
      py::object numbers =
          jaxlib("mlir.dialects.stablehlo").attr("DotDimensionNumbers")(attributes["dot_dimension_numbers"]);
      op.terms =
          hlo::product(hlo::pick(op.operands[0].shape(), numbers.attr("lhs_contracting_dimensions").cast<hlo::Ints>()));
    }
    op.needs_safeguards = needs_safeguards_;
    return op;
  }

  hlo::Values values_of(py::handle theirs) {
    return hlo::map_vector(py::list(py::reinterpret_borrow<py::object>(theirs)), [&](py::handle value) {
      py::object type = value.attr("type");
      std::optional<hlo::DType> dtype = py::hasattr(type, "shape")
                                            ? hlo::dtype_in_mlir(std::string(py::str(type.attr("element_type"))))
                                            : std::nullopt;
      if (!dtype) throw Error("expected a module of PyTorch's tensor types, but it has " + std::string(py::str(type)));
      return hlo::Value(ids_.attr("setdefault")(value, ids_.size()).cast<int>(),
                        {*dtype, type.attr("shape").cast<hlo::Ints>()});
    });
  }

  bool needs_safeguards_;
  py::dict ids_;
};

void run_passes(const py::object& module, const std::string& passes) {
  jaxlib("mlir.passmanager")
      .attr("PassManager")
      .attr("parse")("builtin.module(" + passes + ')', module.attr("context"))
      .attr("run")(module.attr("operation"));
}

}  // namespace

std::string pretty_text(const std::string& stablehlo, bool with_locations) {
  return with_python("print a graph", [&] {
    return parse(stablehlo)
        .attr("operation")
        .attr("get_asm")("enable_debug_info"_a = with_locations)
        .cast<std::string>();
  });
}

std::string portable_text(const std::string& stablehlo) {
  return with_python("export a graph", [&] {
    py::object module = parse(stablehlo);
    jaxlib("mlir.dialects.stablehlo").attr("register_stablehlo_passes")();
    run_passes(module, "func.func(chlo-legalize-to-stablehlo, shape-legalize-to-stablehlo)");
    return std::string(py::str(module));
  });
}

hlo::Module read_module(const std::string& stablehlo) {
  bool needs_safeguards = target().needs_safeguards;
  return with_python("read a module", [&] {
    py::object parsed = parse(stablehlo);
    py::object body = parsed.attr("body");
    hlo::Module module;
    for (py::handle each : body.attr("operations")) {
      py::object function = each.attr("operation");
      hlo::Func read{.body = Reader(needs_safeguards).block_of(function.attr("regions")[py::int_(0)])};
      auto name = function.attr("attributes")["sym_name"].attr("value").cast<std::string>();
      read.symbol = '@' + hlo::quote(name);
      (name == "main" ? module.main : module.functions.emplace_back()) = std::move(read);
    }
    return module;
  });
}

std::string hlo_text(const std::string& stablehlo) {
  return with_python("convert a graph to HLO", [&] {
    py::object computation = jaxlib("_jax").attr("mlir").attr("mlir_module_to_xla_computation")(stablehlo);
    py::object options = jaxlib("_hlo").attr("HloPrintOptions")();
    options.attr("print_operand_shape") = true;
    options.attr("print_metadata") = true;
    return computation.attr("get_hlo_module")().attr("to_string")(options).cast<std::string>();
  });
}

std::string portable_bytecode(const std::string& stablehlo) {
  return with_python("serialize a graph", [&] {
    py::module_ dialect = jaxlib("mlir.dialects.stablehlo");
    py::object version = dialect.attr("get_version_from_compatibility_requirement")(
        dialect.attr("StablehloCompatibilityRequirement").attr("WEEK_12"));
    return jaxlib("_jax").attr("mlir").attr("serialize_portable_artifact")(stablehlo, version).cast<std::string>();
  });
}

// Shardy's whole pipeline would go on to drop the axes that do not divide a result.
hlo::Shardings propagate_shardings(const std::string& stablehlo) {
  return with_python("propagate shardings", [&] {
    py::object module = parse(stablehlo);
    run_passes(module, "sdy-import-pipeline, sdy-user-priority-propagate");
    py::object main = jaxlib("mlir.ir").attr("SymbolTable")(module.attr("operation"))["main"];
    py::object attributes = main.attr("attributes");
    hlo::Shardings shardings;
    if (attributes.contains("res_attrs")) {
      for (py::handle result : attributes["res_attrs"]) {
        shardings.push_back(hlo::Sharding::parse(std::string(py::str(result))));
      }
    }
    return shardings;
  });
}

}  // namespace lazuli::runtime
