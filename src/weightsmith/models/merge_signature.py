"""Merging the signature that a kind supplies into a recipe's keys. What the recipe writes wins."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError, nearest
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import GraphSpec, Input, ModelSpec, Outputs, only_sets_tolerances
from weightsmith.schema.signature import add_tolerances

# One graph, or several by name.
Signature = GraphSpec | dict[str, GraphSpec]
# The graph's name, where there is only one, or one beside those for the checks.
ONLY_GRAPH = "model"


class CheckOnlyGraph(GraphSpec, frozen=True):
    """A call in a kind's signature that weights files are checked with, and that is never exported."""


def split_signature(supplied: Signature) -> tuple[Signature, dict[str, GraphSpec]]:
    """The graphs that can be exported, and those that are only for the checks."""
    if isinstance(supplied, GraphSpec):
        return supplied, {}
    exported, for_checks = {}, {}
    for name, graph in supplied.items():
        if isinstance(graph, CheckOnlyGraph):
            for_checks[name] = GraphSpec(graph.inputs, graph.call, graph.dims, graph.outputs)
        else:
            exported[name] = graph
    if for_checks and list(exported) == [ONLY_GRAPH]:
        return exported[ONLY_GRAPH], for_checks
    return exported, for_checks


def with_further_graphs(spec: ModelSpec, further: Mapping[str, GraphSpec]) -> ModelSpec:
    """The spec with these graphs after its own. Its single call gets a name."""
    graphs = dict(spec.graphs)
    if spec.inputs:
        graphs = {ONLY_GRAPH: GraphSpec(spec.inputs, spec.call, spec.dims, spec.outputs)} | graphs
    graphs |= {name: graph for name, graph in further.items() if name not in graphs}
    return replace(spec, call=None, inputs={}, dims={}, outputs=(), graphs=graphs)


def with_signature(spec: ModelSpec, supplied: Signature) -> ModelSpec:
    """The spec, completed from the kind's signature.

    `dims` are merged by name. Each of the other keys is the recipe's or the kind's as a whole.
    """
    if spec.graphs:
        return spec
    supplied, _ = split_signature(supplied)
    if only_sets_tolerances(spec.outputs) and not (spec.call or spec.inputs):
        return add_tolerances(with_signature(replace(spec, outputs=()), supplied), spec.outputs, "outputs")
    if isinstance(supplied, GraphSpec):
        return replace(
            spec,
            call=spec.call or supplied.call,
            inputs=spec.inputs or supplied.inputs,
            dims=supplied.dims | spec.dims,
            outputs=_merged_outputs(spec, supplied.outputs),
        )
    if spec.inputs:
        return spec
    if spec.call or spec.outputs:
        raise WeightsmithError(
            f"call and outputs describe one graph, and this model has {', '.join(supplied)}. "
            "Write `inputs` too, or `graphs`."
        )
    graphs = {name: replace(graph, dims=graph.dims | spec.dims) for name, graph in supplied.items()}
    return replace(spec, graphs=graphs)


def with_samples(spec: ModelSpec, supplied: Signature) -> ModelSpec:
    """Give a written input that says nothing of its values the samples of the kind's input of that name."""
    sampled: set[str] = set()
    for graph in _graphs(supplied):
        sampled.update(name for name, input_ in graph.inputs.items() if input_.data == FROM_KIND)
    graphs = {
        name: replace(graph, inputs=_with_data_from_kind(graph.inputs, sampled))
        for name, graph in spec.graphs.items()
    }
    return replace(spec, inputs=_with_data_from_kind(spec.inputs, sampled), graphs=graphs)


def refuse_misspelled_dims(written: ModelSpec, merged: ModelSpec, supplied: Signature) -> None:
    """Raise for an unused name in `dims` that resembles one of the kind's.

    Other unused names are allowed, since the members of a family share their dims.
    """
    known = {dim for graph in _graphs(supplied) for dim in graph.dims}
    used = {dim for graph in merged.by_graph().values() for dim in graph.named_dims}
    for dim in sorted(written.dims.keys() - known - used):
        if meant := _similar_dim(dim, known):
            raise WeightsmithError(f"dims.{dim}: no input's shape has this name. Did you mean '{meant}'?")


def _graphs(signature: Signature) -> list[GraphSpec]:
    if isinstance(signature, GraphSpec):
        return [signature]
    return list(signature.values())


def _similar_dim(dim: str, known: Collection[str]) -> str | None:
    """A longer name, such as `batch_size` for `batch`, or else the nearest in spelling."""
    for name in sorted(known):
        if name.startswith(f"{dim}_"):
            return name
    return nearest(dim, known)


def _with_data_from_kind(inputs: Mapping[str, Input], sampled: Collection[str]) -> dict[str, Input]:
    marked = dict(inputs)
    for name, input_ in inputs.items():
        has_values = input_.range is not None or input_.data is not None or input_.fill is not None
        if name in sampled and input_.shape is not None and not has_values:
            marked[name] = replace(input_, data=FROM_KIND)
    return marked


def _merged_outputs(spec: ModelSpec, supplied: Outputs) -> Outputs:
    written = spec.outputs
    if written:
        # A list of names picks among the kind's outputs, which keep their shapes and places.
        if isinstance(written, tuple) and isinstance(supplied, dict) and supplied.keys() >= set(written):
            return {name: supplied[name] for name in written}
        return written
    if spec.call:
        return ()
    if spec.inputs and isinstance(supplied, dict):
        # Written inputs may name their axes differently, and may have no input for the state.
        return {name: replace(output, shape=None) for name, output in supplied.items() if not output.feeds}
    return supplied
