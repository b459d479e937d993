// Work on StableHLO modules that needs no client.
#include "runtime/jaxlib/client.h"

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

void run_passes(const py::object& module, const std::string& passes) {
  jaxlib("mlir.passmanager")
      .attr("PassManager")
      .attr("parse")("builtin.module(" + passes + ')', module.attr("context"))
      .attr("run")(module.attr("operation"));
}

}  // namespace

std::string pretty_text(const std::string& stablehlo) {
  return with_python("print a graph", [&] { return std::string(py::str(parse(stablehlo))); });
}

std::string portable_text(const std::string& stablehlo) {
  return with_python("export a graph", [&] {
    py::object module = parse(stablehlo);
    jaxlib("mlir.dialects.stablehlo").attr("register_stablehlo_passes")();
    run_passes(module, "func.func(chlo-legalize-to-stablehlo, shape-legalize-to-stablehlo)");
    return std::string(py::str(module));
  });
}

std::string generic_text(const std::string& stablehlo) {
  return with_python("read a module", [&] {
    return parse(stablehlo).attr("operation").attr("get_asm")("print_generic_op_form"_a = true).cast<std::string>();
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
