"""Capturing a graph with torch.jit or torch.export, which is where most runtimes start.

A toolchain gets the captured graph as a file, because its Python doesn't have the model's code.
"""

import ast
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode

from weightsmith.errors import CheckError
from weightsmith.formats.runtime.export_internals import (
    call_native_kernel,
    guards_of,
    is_fake,
    with_decomposition,
)
from weightsmith.formats.runtime.failures import explaining
from weightsmith.models.analysis.module_calls import ModuleCall, following_modules
from weightsmith.models.graph import Graph
from weightsmith.schema.dims import SizeRange


def traced(graph: Graph) -> Any:
    """The graph as a TorchScript module, traced on its example."""
    example = tuple(tensor.clone() for tensor in graph.example)
    with explaining("torch.jit can't trace the model", graph):
        return torch.jit.trace(graph.module, example, check_trace=False)  # type: ignore[no-untyped-call]


def exported(graph: Graph, bounds: Mapping[str, int] | None = None) -> ExportedProgram:
    """The graph as a torch.export program that holds no unused weights, paths or example data.

    It refuses sizes outside the graph's ranges. `bounds` gives other dynamic dimensions their largest sizes.
    """
    program = _export(graph, bounds or {})
    if _fixed_axes(graph, _input_values(graph, program)):
        program = _export_again(graph, bounds or {})
    _remove_unused_weights(program)
    _allow_sizes_under_two(program)
    _hold_to_ranges(graph, program)
    _remove_source_paths(program)
    # Without any example, the loaded module would no longer refuse the sizes that it wasn't exported for.
    zeros = tuple(tensor.new_zeros(()).expand(tensor.shape) for tensor in graph.example)
    program.example_inputs = zeros, {}
    return program


@contextmanager
def trace_file(graph: Graph) -> Iterator[Path]:
    """A temporary file for `torch.jit.load`. Its folder is removed with whatever a tool has put there."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.pt")
        with explaining("torch.jit can't save its trace of the model", graph):
            traced(graph).save(path)
        yield path


@contextmanager
def program_file(graph: Graph, bounds: Mapping[str, int] | None = None) -> Iterator[Path]:
    """A temporary file for `torch.export.load`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.pt2")
        with explaining("torch.export can't save its program", graph):
            torch.export.save(exported(graph, bounds), path)
        yield path


def _dynamic_shapes(graph: Graph, bounds: Mapping[str, int]) -> tuple[dict[int, Any], ...] | None:
    """The exporter's argument of that name."""
    shapes = []
    for axes in graph.dynamic_axes():
        shapes.append(
            {index: _dim(graph.size_ranges.get(name), bounds.get(name)) for index, name in axes.items()}
        )
    if not any(shapes):
        return None
    return tuple(shapes)


def _dim(sizes: SizeRange | None, bound: int | None) -> Any:
    """What the exporter may assume of one dynamic axis."""
    if sizes is None:
        return Dim.AUTO(max=bound)
    # The exporter assumes 2 or more anyway.
    least = max(sizes.min or 0, 2)
    most = bound if sizes.max is None else sizes.max
    if most is not None:
        # It would fix an axis that has only one such size. The guards hold the declared range.
        most = max(most, least + 1)
    return Dim.AUTO(min=least, max=most)


def _hold_to_ranges(graph: Graph, program: ExportedProgram) -> None:
    """Have the program take the smallest size of each range, and refuse the sizes outside."""
    guards = guards_of(program)
    guards[:] = [guard for guard in guards if not _rules_out_one_part(guard)]
    guards.extend(_range_guards(graph))


def _rules_out_one_part(guard: str) -> bool:
    """Whether the guard has the form `a * b != a`, as it does where an axis is split into `b` parts."""
    match ast.parse(guard, mode="eval").body:
        case ast.Compare(left, [ast.NotEq()], [right]):
            sides = (_factors(side, with_constants=True) for side in (left, right))
            smaller, larger = sorted(sides, key=len)
            return smaller < larger
    return False


def _range_guards(graph: Graph) -> Iterator[str]:
    """Conditions that refuse the sizes outside the graph's ranges.

    The program's own bounds don't do: it ignores a lower bound under 3, and the factor of a derived `Dim`.
    """
    parameters = inspect.signature(graph.module.forward).parameters
    for parameter, axes in zip(parameters, graph.dynamic_axes(), strict=True):
        for index, name in axes.items():
            if (sizes := graph.size_ranges.get(name)) is None:
                continue
            size = f"L[{parameter!r}].size()[{index}]"
            if sizes.min:
                yield f"{size} >= {sizes.min}"
            if sizes.max is not None:
                yield f"{size} <= {sizes.max}"
            if sizes.multiple_of > 1:
                yield f"{size} % {sizes.multiple_of} == 0"


def _export(graph: Graph, bounds: Mapping[str, int]) -> ExportedProgram:
    dynamic_shapes = _dynamic_shapes(graph, bounds)
    with explaining("torch.export can't capture the model", graph), _recurrent_layers_of_any_length():
        return torch.export.export(graph.module, graph.example, dynamic_shapes=dynamic_shapes, strict=False)


def _export_again(graph: Graph, bounds: Mapping[str, int]) -> ExportedProgram:
    """For an export that has silently fixed an axis: avoid that, or else raise an error that says where."""
    inputs: list[torch.Tensor] = []
    culprits: list[ModuleCall] = []

    def look(call: ModuleCall | None) -> None:
        if call and not culprits and _fixed_axes(graph, inputs):
            culprits.append(call)

    with (
        graph.module.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)),
        following_modules(
            graph.module.model, on_enter=lambda call: look(call.caller), on_leave=lambda call, _: look(call)
        ) as stack,
        _PoolingOfAnyLength(),
    ):
        program = _export(graph, bounds)
    fixed = _fixed_axes(graph, _input_values(graph, program))
    if not fixed:
        return program
    where = culprits[0] if culprits else stack.innermost
    raise CheckError(
        f"torch.export fixed {fixed[0]}, since {where} uses that size as a Python number, as a loop over the "
        "axis does. Leave it out of `dynamic`."
    )


def _input_values(graph: Graph, program: ExportedProgram) -> list[torch.Tensor]:
    # The weights' placeholders come before the inputs'.
    nodes = list(program.graph.find_nodes(op="placeholder"))[-len(graph.inputs) :]
    return [node.meta["val"] for node in nodes]


def _fixed_axes(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[str]:
    """Words for each dynamic axis that has become a number in the exporter's stand-ins for the inputs."""
    fixed = []
    for port, axes, tensor in zip(graph.inputs, graph.dynamic_axes(), inputs, strict=False):
        for index, name in axes.items():
            if str(tensor.shape[index]).isdecimal():
                fixed.append(f"'{name}' of the input '{port.name}' at {tensor.shape[index]}")
    return fixed


class _PoolingOfAnyLength(TorchFunctionMode):
    """torch's `max_pool1d` reads the sizes as numbers. The variant that also gives the indices doesn't."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.max_pool1d, torch.nn.functional.max_pool1d):
            return torch.nn.functional.max_pool1d_with_indices(*args, **(kwargs or {}))[0]
        return func(*args, **(kwargs or {}))


def _remove_unused_weights(program: ExportedProgram) -> None:
    """A graph may be one part of a model, and the exporter keeps the weights of all of it."""
    specs = program.graph_signature.input_specs
    nodes = list(program.graph.find_nodes(op="placeholder"))
    mutated = {spec.target for spec in program.graph_signature.output_specs}
    for spec, node in list(zip(specs, nodes, strict=True)):
        if spec.kind != InputKind.USER_INPUT and not node.users and spec.target not in mutated:
            program.graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(spec.target or "", None)
            program.constants.pop(spec.target or "", None)
    program.graph_module.recompile()


def _remove_source_paths(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
                node.meta.pop("from_node", None)


def _allow_sizes_under_two(program: ExportedProgram) -> None:
    """Remove the conditions that come only from torch's assumption that each size is 2 or more.

    torch means the program to take 0 and 1 as well, but those conditions refuse a batch of one in attention,
    or a `past + new` under 4. The checks find out whether the program is right at those sizes.
    """
    guards = guards_of(program)
    has_sum = any(" + " in guard for guard in guards)
    for size, span in program.range_constraints.items():
        # An axis that is a sum of others, as a mask's may be, gets its own symbol. A guard still ties it to
        # the sum.
        if not size.is_Symbol or (has_sum and span.lower == 4):
            program.range_constraints[size] = type(span)(0, span.upper)
    guards[:] = [guard for guard in guards if not _rules_out_one(guard)]


def _rules_out_one(guard: str) -> bool:
    """Whether the guard has the form `a != 1` or `a % (a * b) != 0`."""
    match ast.parse(guard, mode="eval").body:
        case ast.Compare(ast.BinOp(part, ast.Mod(), whole), [ast.NotEq()], [ast.Constant(0)]):
            return _factors(part) < _factors(whole)
        case ast.Compare(ast.BinOp(op=ast.Mod())):
            return False
        case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]):
            return True
    return False


def _factors(node: ast.expr, with_constants: bool = False) -> set[str]:
    """The factors of a product."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return _factors(node.left, with_constants) | _factors(node.right, with_constants)
    if isinstance(node, ast.Constant) and not with_constants:
        return set()
    return {ast.dump(node)}


@contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """Keep the exporter from fixing the sequence length of an LSTM, GRU or RNN.

    The program holds such a layer as one operator. But to learn the shapes of its results, torch loops
    over the steps, and so fixes their number.
    """
    aten = torch.ops.aten
    with ExitStack() as stack:
        for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            stack.enter_context(with_decomposition(layer.input, _shapes_only(layer.input)))
        yield


def _shapes_only(operator: Any) -> Callable[..., Sequence[torch.Tensor]]:
    """A decomposition of a recurrent operator that gives empty results of the right shapes."""

    def decomposition(sequence: torch.Tensor, state: Any, *options: Any) -> Sequence[torch.Tensor]:
        if not is_fake(sequence):
            # The model may compute a constant with the layer.
            results: Sequence[torch.Tensor] = call_native_kernel(operator, sequence, state, *options)
            return results
        # An LSTM has two states.
        states = [state] if isinstance(state, torch.Tensor) else state
        is_bidirectional, is_batch_first = options[-2:]
        directions = 2 if is_bidirectional else 1
        if is_batch_first:
            batch, length = sequence.shape[:2]
        else:
            length, batch = sequence.shape[:2]
        output = sequence.new_empty(length, batch, states[0].shape[-1] * directions)
        if is_batch_first:
            output = output.transpose(0, 1)
        return output, *(hidden.new_empty(hidden.shape) for hidden in states)

    return decomposition
