"""A graph as torch records it, which is where most runtimes start."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from weightsmith.errors import CheckError
from weightsmith.models.graph import Graph


def traced(graph: Graph) -> Any:
    """A TorchScript module of one call with the example."""
    example = tuple(tensor.clone() for tensor in graph.example)
    return torch.jit.trace(graph.module, example, check_trace=False)  # type: ignore[no-untyped-call]


def exported(graph: Graph, bounds: Mapping[str, int] | None = None) -> ExportedProgram:
    """With the graph's dynamic axes, each up to its size in `bounds` if it has one there. It holds no unused
    weights, paths or example data."""
    axes = [
        {index: Dim.AUTO(max=(bounds or {}).get(name)) for index, name in each.items()}
        for each in graph.dynamic_axes()
    ]
    with _recurrent_layers_of_any_length():
        program = torch.export.export(
            graph.module,
            graph.example,
            dynamic_shapes=tuple(axes) if any(axes) else None,
            strict=False,
        )
    _refuse_fixed_axes(graph, program)
    _remove_unused_weights(program)
    _allow_sizes_under_two(program)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
    # Without any example, the loaded module would no longer refuse the sizes that it wasn't exported for.
    program.example_inputs = tuple(each.new_zeros(()).expand(each.shape) for each in graph.example), {}
    return program


def _refuse_fixed_axes(graph: Graph, program: ExportedProgram) -> None:
    """The exporter fixes an axis without a word when the code needs its size as a Python number."""
    nodes = list(program.graph.find_nodes(op="placeholder"))[-len(graph.inputs) :]
    for port, axes, node in zip(graph.inputs, graph.dynamic_axes(), nodes, strict=True):
        for index, name in axes.items():
            if str(size := node.meta["val"].shape[index]).isdecimal():
                raise CheckError(
                    f"torch.export fixed '{name}' of the input '{port.name}' at {size}, since the model uses "
                    "that size as a Python number, as a loop over the axis does. Leave it out of `dynamic`."
                )


def _allow_sizes_under_two(program: ExportedProgram) -> None:
    """torch traces as if each size were 2 or more, and means the program to take 0 and 1 as well. But what
    it has concluded from that stays behind as conditions, which refuse a batch of one in attention, or a
    `past + new` under 4. Whether the program is right at those sizes is for the checks to find."""
    has_sum = any(" + " in guard for guard in program._guards_code)
    for size, span in program.range_constraints.items():
        # An axis that is a sum of others, as a mask's may be, gets its own symbol. A guard still ties it to
        # the sum.
        if not size.is_Symbol or (has_sum and span.lower == 4):
            program.range_constraints[size] = type(span)(0, span.upper)
    program._guards_code[:] = [guard for guard in program._guards_code if not _rules_out_one(guard)]


def _rules_out_one(guard: str) -> bool:
    """Whether it has the form `a != 1` or `a % (a * b) != 0`."""
    match ast.parse(guard, mode="eval").body:
        case ast.Compare(ast.BinOp(part, ast.Mod(), whole), [ast.NotEq()], [ast.Constant(0)]):
            return _factors(part) < _factors(whole)
        case ast.Compare(ast.BinOp(op=ast.Mod())):
            return False
        case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]):
            return True
    return False


def _factors(node: ast.expr) -> set[str]:
    """Those of a product that are sizes."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return _factors(node.left) | _factors(node.right)
    return set() if isinstance(node, ast.Constant) else {ast.dump(node)}


def _remove_unused_weights(program: ExportedProgram) -> None:
    """A graph may be one part of a model, and the exporter keeps the weights of all of it."""
    specs, nodes = program.graph_signature.input_specs, list(program.graph.find_nodes(op="placeholder"))
    written = {spec.target for spec in program.graph_signature.output_specs}
    for spec, node in list(zip(specs, nodes, strict=True)):
        if spec.kind != InputKind.USER_INPUT and not node.users and spec.target not in written:
            program.graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(spec.target or "", None)
            program.constants.pop(spec.target or "", None)
    program.graph_module.recompile()


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """The program holds such a layer as one operator. But to learn the shapes of its results, torch loops
    over the steps, and so fixes their number."""
    aten = torch.ops.aten
    with ExitStack() as stack:
        # torch 2.9 lacks this. There such an axis is fixed, and the export is refused for that.
        with suppress(ImportError):
            from torch.export._patches import _register_rnn_while_loop_decomposition as register

            for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
                stack.enter_context(register(layer.input, _shapes_only(layer.input)))
        yield


def _shapes_only(operator: Any) -> Callable[..., Sequence[torch.Tensor]]:
    def results(steps: torch.Tensor, state: Any, *options: Any) -> Sequence[torch.Tensor]:
        if not torch._subclasses.fake_tensor.is_fake(steps):
            # The model may compute a constant with it.
            real: Sequence[torch.Tensor] = operator._op_dk(
                torch._C.DispatchKey.CompositeImplicitAutograd, steps, state, *options
            )
            return real
        states = [state] if isinstance(state, torch.Tensor) else state
        is_bidirectional, is_batch_first = options[-2:]
        length, batch = (steps.transpose(0, 1) if is_batch_first else steps).shape[:2]
        output = steps.new_empty(length, batch, states[0].shape[-1] * (2 if is_bidirectional else 1))
        return output.transpose(0, 1) if is_batch_first else output, *(s.new_empty(s.shape) for s in states)

    return results
