"""A graph's inputs and outputs: those that it must have, and reading, naming, declaring and checking them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from weightsmith.errors import CheckError
from weightsmith.formats.onnx.graph import claim_names, port_of
from weightsmith.formats.onnx.options import OnnxSettings
from weightsmith.formats.onnx.validation import require_distinct_names, require_one_name_each
from weightsmith.models.graph import ports
from weightsmith.models.inputs import Case
from weightsmith.models.outputs import flatten, refuse_swapped_names
from weightsmith.models.ports import Port
from weightsmith.models.runner import ModelRunner

# Operators whose result can have a size that follows from values, and not from the inputs' sizes.
_SIZED_BY_VALUE = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If"}


@dataclass(frozen=True)
class GraphSignature:
    """A graph's inputs and outputs, under their names in the file."""

    inputs: list[Port]
    outputs: list[Port]

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]


def read_signature(graph: ir.Graph) -> GraphSignature:
    """The inputs and outputs that the graph declares."""
    inputs = [port_of(value) for value in graph.inputs]
    outputs = [port_of(value) for value in graph.outputs]
    return GraphSignature(inputs, outputs)


def expected_signature(settings: OnnxSettings, model: ModelRunner) -> GraphSignature:
    """The inputs and outputs that the file must have, by the recipe and by what the model returns."""
    inputs, outputs = ports(model, settings.dynamic)
    if settings.output_names:
        _refuse_misplaced_result_keys(settings.output_names, model)
    signature = GraphSignature(
        _renamed("input", inputs, settings.input_names),
        _renamed("output", outputs, settings.output_names),
    )
    require_distinct_names([*signature.input_names, *signature.output_names])
    return signature


def check_signature(graph: ir.Graph, expected: GraphSignature) -> None:
    """Raise CheckError if the graph has other names, dtypes or shapes."""
    actual = read_signature(graph)
    _check_ports("input", actual.inputs, expected.inputs)
    _check_ports("output", actual.outputs, expected.outputs)


def name_ports(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Give the graph's inputs and outputs these names, in order."""
    if len(graph.inputs) != len(inputs) or len(graph.outputs) != len(outputs):
        raise CheckError(
            f"it has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs, "
            f"and the model {len(inputs)} and {len(outputs)}"
        )
    claim_names(graph, dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True)))


def declare_outputs(
    graph: ir.Graph,
    signature: GraphSignature,
    model: ModelRunner,
    cases: Sequence[Case],
    probes: Sequence[Case],
) -> None:
    """Give the outputs their shapes, from the model's results on cases of several sizes.

    Exporters leave made-up names on axes that are fixed, or that follow a dimension of the inputs. An axis
    may follow one only at even sizes or up to a limit, which the `probes` show.
    """

    def ranks(case: Case) -> list[int]:
        return [output.ndim for output in model.reference(case).values()]

    usual_ranks = ranks(cases[0])
    cases = [*cases, *(case for case in probes if ranks(case) == usual_ranks)]
    axis_namer = _AxisNamer(graph, signature.inputs, cases)
    results = [list(model.reference(case).values()) for case in cases]
    for index, (value, port) in enumerate(zip(graph.outputs, signature.outputs, strict=True)):
        if port.shape is not None:
            value.shape = ir.Shape(port.shape)
            continue
        shapes = [result[index].shape for result in results]
        if len({len(shape) for shape in shapes}) > 1:
            raise CheckError(
                f"the model's output '{port.name}' changes its number of axes with the inputs' sizes "
                f"({', '.join(str(list(shape)) for shape in shapes)}), which ONNX can't declare. "
                "Look for a squeeze() without an axis, or set `dynamic: false`."
            )
        value.shape = axis_namer.shape_of(port.name, shapes, port_of(value).shape or ())


class _AxisNamer:
    """Works out what each axis of an output is, by how its size moves from case to case."""

    def __init__(self, graph: ir.Graph, inputs: Sequence[Port], cases: Sequence[Case]) -> None:
        self._input_shapes = [port.shape or () for port in inputs]
        dynamic = {axis for shape in self._input_shapes for axis in shape if isinstance(axis, str)}
        # The size of each dynamic dimension in each case.
        self._dim_sizes: Mapping[str, list[int]] = {
            dim: [case.dims[dim] for case in cases] for dim in cases[0].dims if dim in dynamic
        }
        every_dim_doubles = all(max(sizes) >= 2 * min(sizes) for sizes in self._dim_sizes.values())
        is_sized_by_value = any(node.op_type in _SIZED_BY_VALUE for node in graph.all_nodes())
        # Whether an axis that has one size in all cases has it for any input.
        self._constant_means_fixed = every_dim_doubles and not is_sized_by_value

    def shape_of(
        self, output: str, shapes: Sequence[Sequence[int]], exported: Sequence[int | str]
    ) -> ir.Shape:
        """The shape to declare, given the output's shape in each case and the one that the exporter wrote."""
        rank = len(shapes[0])
        if len(exported) != rank:
            exported = [""] * rank
        axes = []
        for axis in range(rank):
            sizes = [shape[axis] for shape in shapes]
            axes.append(self._size_or_name(output, axis, sizes, exported[axis]))
        return ir.Shape(axes)

    def _size_or_name(self, output: str, axis: int, sizes: list[int], exported: int | str) -> int | str:
        is_constant = len(set(sizes)) == 1
        matching_dims = [dim for dim, dim_sizes in self._dim_sizes.items() if dim_sizes == sizes]
        if exported in matching_dims or (is_constant and exported == sizes[0]):
            return exported
        if is_constant and self._constant_means_fixed:
            return sizes[0]
        if is_constant or not matching_dims:
            return f"{output}_{axis}"
        # If height and width are equal, choose the one that an input has at this same axis.
        at_same_axis = [shape[axis] for shape in self._input_shapes if len(shape) > axis]
        for dim in matching_dims:
            if dim in at_same_axis:
                return dim
        return matching_dims[0]


def _refuse_misplaced_result_keys(output_names: Sequence[str], model: ModelRunner) -> None:
    """`output_names` go by position. Refuse one that is the key of another of the model's results."""
    spec = model.spec
    if any(spec.output(name).at for name in spec.outputs):
        return
    keys = model.remembered("keys", _result_keys)
    selects_by_key = bool(spec.outputs) and set(spec.outputs) <= set(keys)
    if not selects_by_key:
        refuse_swapped_names("output_names", output_names, keys, "a key of the model's result")


def _result_keys(source: ModelRunner) -> list[str]:
    result = source.result(source.example().inputs)
    return list(dict(flatten(result)))


def _renamed(kind: str, recipe_ports: list[Port], names: Sequence[str]) -> list[Port]:
    """The inputs or outputs under `names`, if there are any."""
    if not names:
        return recipe_ports
    recipe_names = [port.name for port in recipe_ports]
    require_one_name_each(kind, names, recipe_names)
    refuse_swapped_names(f"{kind}_names", names, recipe_names, f"the name of an {kind}")
    return [dataclasses.replace(port, name=name) for port, name in zip(recipe_ports, names, strict=True)]


def _check_ports(kind: str, actual: Sequence[Port], expected: Sequence[Port]) -> None:
    actual_names = [port.name for port in actual]
    expected_names = [port.name for port in expected]
    if actual_names != expected_names:
        raise CheckError(f"its {kind}s are {actual_names}, not {expected_names}")
    for port, expected_port in zip(actual, expected, strict=True):
        if port.dtype != expected_port.dtype or expected_port.shape not in (None, port.shape):
            raise CheckError(f"its {kind} is `{port}`, not `{expected_port}`")
