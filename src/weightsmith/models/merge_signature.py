"""A recipe's keys, with those that its kind supplies. What the recipe writes wins."""

from collections.abc import Mapping

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError, nearest
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import GraphSpec, Input, ModelSpec, Outputs

Signature = GraphSpec | dict[str, GraphSpec]


def with_signature(spec: ModelSpec, supplied: Signature) -> ModelSpec:
    """`dims` are merged by name. Each of the other keys is the recipe's or the kind's as a whole."""
    if spec.graphs:
        return spec
    if isinstance(supplied, GraphSpec):
        outputs = _stateless(supplied.outputs) if spec.inputs else supplied.outputs
        return replace(
            spec,
            call=spec.call or supplied.call,
            inputs=spec.inputs or supplied.inputs,
            dims=supplied.dims | spec.dims,
            outputs=_chosen(spec.outputs, supplied.outputs) or (() if spec.call else outputs),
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
    """A written input that says nothing of its values gets the samples of the kind's input of that name."""
    graphs = [supplied] if isinstance(supplied, GraphSpec) else supplied.values()
    sampled = {name for graph in graphs for name, each in graph.inputs.items() if each.data == FROM_KIND}

    def marked(inputs: Mapping[str, Input]) -> dict[str, Input]:
        return {
            name: replace(each, data=FROM_KIND) if name in sampled and _is_plain(each) else each
            for name, each in inputs.items()
        }

    own = {name: replace(graph, inputs=marked(graph.inputs)) for name, graph in spec.graphs.items()}
    return replace(spec, inputs=marked(spec.inputs), graphs=own)


def refuse_misspelled_dims(written: ModelSpec, whole: ModelSpec, supplied: Signature) -> None:
    """Other unused names are let be: the members of a family share their dims."""
    graphs = [supplied] if isinstance(supplied, GraphSpec) else supplied.values()
    known = {dim for graph in graphs for dim in graph.dims}
    used = {dim for graph in whole.by_graph().values() for dim in graph.named_dims}
    for dim in sorted(written.dims.keys() - known - used):
        if meant := next((n for n in sorted(known) if n.startswith(f"{dim}_")), None) or nearest(dim, known):
            raise WeightsmithError(f"dims.{dim}: no input's shape has this name. Did you mean '{meant}'?")


def _is_plain(given: Input) -> bool:
    return given.shape is not None and all(each is None for each in (given.range, given.data, given.fill))


def _chosen(written: Outputs, supplied: Outputs) -> Outputs:
    """A list of names picks among the kind's outputs, which keep their shapes and places."""
    if isinstance(written, tuple) and isinstance(supplied, dict) and supplied.keys() >= set(written):
        return {name: supplied[name] for name in written}
    return written


def _stateless(outputs: Outputs) -> Outputs:
    """For written inputs, whose axes may have other names, and which may have no place for state."""
    if isinstance(outputs, tuple):
        return outputs
    return {name: replace(each, shape=None) for name, each in outputs.items() if not each.feeds}
