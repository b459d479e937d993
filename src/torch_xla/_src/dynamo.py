"""The backend behind `torch.compile(backend="openxla")`."""

from collections.abc import Callable, Sequence

from torch import Tensor, fx
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from torch_xla import _XLAC
from torch_xla._src.capture.context import can_record, is_transformed, without_caching_modes
from torch_xla._src.capture.forward_backward import RecordedForwardBackward, Unrepeatable
from torch_xla._src.diagnostics import explain
from torch_xla._src.util import graph_modules

_MAX_RECORDINGS = 64
_Recording = tuple[RecordedForwardBackward, pytree.TreeSpec | None]  # None for a flat tuple, as Dynamo returns.


def _checkpoint(function: fx.GraphModule, *args: object, **_: object) -> object:
    # Dynamo's checkpoint op does not restore the random state, so it would recompute with other dropout masks.
    return checkpoint(function, *args, use_reentrant=False)


def _is_custom_op(target: object) -> bool:
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    built_in = ("aten::", "prims::", "lazuli::")
    return isinstance(packet, OpOverloadPacket) and not packet._qualified_op_name.startswith(built_in)


class _CompiledGraph:
    """Runs an FX graph. It is recorded once for each set of shapes, modes and other arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        for part in graph_modules(module):
            for node in part.graph.nodes:
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = _checkpoint
        self._module = module
        self._recordings: dict[object, _Recording | None] = {}

    def __call__(self, *args: object) -> object:
        if is_transformed():
            return self._module(*args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        others = () if len(tensors) == len(args) else tuple(None if isinstance(a, Tensor) else repr(a) for a in args)
        key = _XLAC.call_key(tensors), others
        if key not in self._recordings:
            if len(self._recordings) == _MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = self._record([Tensor if isinstance(a, Tensor) else a for a in args], tensors)
        recording = self._recordings[key]
        if recording is None:
            return self._module(*args)
        call, structure = recording
        return tuple(call.run(tensors)) if structure is None else structure.unflatten(call.run(tensors))

    def _record(self, template: list[object], tensors: list[Tensor]) -> _Recording | None:
        structure: list[pytree.TreeSpec | None] = []

        def op_by_op(operands: Sequence[Tensor]) -> list[object]:
            given = iter(operands)
            returned = self._module(*(next(given) if each is Tensor else each for each in template))
            leaves, spec = pytree.tree_flatten(returned)
            structure[:] = [None if spec == pytree.tree_structure((0,) * len(leaves)) else spec]
            return list(leaves)

        try:
            self._check(template, tensors)
            with without_caching_modes():
                return RecordedForwardBackward(op_by_op, tensors), structure[0]
        except Exception as error:  # An error of the program's own is raised again when the graph runs op by op.
            _XLAC.count("DynamoGraphsRunOpByOp")
            explain.say(f"a graph of torch.compile is recorded op by op at each call: {error}")
            return None

    def _check(self, template: list[object], tensors: list[Tensor]) -> None:
        if not can_record(tensors) or not all(tensor.device.type == "xla" for tensor in tensors):
            raise Unrepeatable("not all its inputs are plain xla tensors")
        if not all(each is Tensor or isinstance(each, int | float | str | None) for each in template):
            raise Unrepeatable("an input is neither a tensor nor a number")
        for part in graph_modules(self._module):
            for node in part.graph.nodes:
                if node.target is _checkpoint:
                    raise Unrepeatable("it uses checkpointing, which would save no memory")
                if node.op == "call_module" or any(name in str(node.target) for name in ("as_strided", "print")):
                    raise Unrepeatable(f"it calls {node.target}")
                if _is_custom_op(node.target):
                    raise Unrepeatable(f"it calls the custom op {node.target}, which may read more than its arguments")
                if node.op == "get_attr" and not isinstance(getattr(part, node.target, None), fx.GraphModule):
                    raise Unrepeatable(f"it holds {node.target}, which may change")


def extract_compiled_graph(xla_model: fx.GraphModule, xla_args: Sequence[object]) -> Callable[..., object]:
    """Return a function that computes what the FX graph does. The arguments are not needed until it is called."""
    return _CompiledGraph(xla_model)
