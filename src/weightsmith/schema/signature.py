"""An artifact's signature: its call, inputs, dims, outputs and graphs, merged over the recipe's and checked.

Here the graph named '' is the recipe's own `inputs` and `call`, as in `ModelSpec.by_graph`.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from weightsmith.errors import listing, nearest, suggestion
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.dims import (
    DimSpec,
    SizeError,
    example_sizes,
    is_expression,
    operands,
    range_of,
    with_operands,
)
from weightsmith.schema.model import GraphSpec, ModelSpec, Outputs, only_sets_tolerances, with_tolerances


def artifact_spec(
    base: ModelSpec, options: ArtifactOptions, per_graph: bool, key: str, is_base_exported: bool = False
) -> ModelSpec:
    """The spec for one artifact, whose key in the recipe is `key`. It keeps only the dims that it uses.

    A format that writes a file for each graph (`per_graph`) gets either the named graphs or the recipe's own
    call, never both. An artifact that is made from an export of `base` can only narrow its ranges of sizes.
    """
    if only_sets_tolerances(options.outputs) and (base.outputs or base.graphs or base.kind):
        # A kind's outputs are known only once its model is loaded. This is called again then.
        if base.graphs or (base.inputs and base.outputs):
            base = add_tolerances(base, options.outputs or (), f"{key}.outputs")
        options = replace(options, outputs=None)
    specs = _selected_graphs(base, options, per_graph, key)
    _check_options_fit(specs, options, key)
    check_expressions(options.dims, f"{key}.dims")
    is_only_graph = len(specs) == 1
    merged = {name: _merge_options(base, spec, options, is_only_graph) for name, spec in specs.items()}
    if is_base_exported:
        merged = {name: _within_ranges(merged[name], specs[name], f"{key}.dims") for name in merged}
    used_dims = {dim for spec in merged.values() for dim in spec.named_dims}
    refuse_unused_dims(options.dims, used_dims, f"{key}.dims")

    result = replace(base, call=None, inputs={}, dims={}, outputs=())
    graphs = {}
    for name, spec in merged.items():
        prefix = f"graphs.{name}." if name else ""
        outputs_prefix = prefix if options.outputs is None else f"{key}."
        _check_tensors(spec, prefix)
        _check_feeds(spec, name, base, outputs_prefix)
        dims = _used_dims(spec, prefix)
        spec = replace(spec, outputs=_with_links_to(merged, spec))
        if name:
            graphs[name] = GraphSpec(spec.inputs, spec.call, dims, spec.outputs)
        else:
            result = replace(spec, dims=dims)
    result = replace(result, graphs=graphs)
    in_running_order(result)
    return result


def add_tolerances(spec: ModelSpec, outputs: Outputs, key: str) -> ModelSpec:
    """The spec with the tolerances that `outputs` sets, in every graph that has an output of that name."""
    tolerances = {name: replace(spec, outputs=outputs).output(name).tolerance for name in outputs}
    known = [name for graph in spec.by_graph().values() for name in graph.outputs]
    for name in tolerances:
        if name not in known:
            raise SchemaError(f"{key}.{name}", f"there is no such output.{suggestion(name, known)}")
    graphs = {
        name: replace(graph, outputs=with_tolerances(graph.outputs, tolerances))
        for name, graph in spec.graphs.items()
    }
    return replace(spec, outputs=with_tolerances(spec.outputs, tolerances), graphs=graphs)


def without_links(spec: ModelSpec) -> ModelSpec:
    """The spec without `feeds` from one graph into another."""
    specs = spec.by_graph()
    graphs = {
        name: replace(graph, outputs=_with_links_to({}, specs[name])) for name, graph in spec.graphs.items()
    }
    return replace(spec, graphs=graphs)


def in_running_order(spec: ModelSpec) -> list[str]:
    """The graphs' names, each after those that feed it."""
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(spec.by_graph(), ()))
    fed_by: dict[str, str] = {}
    for link in spec.links:
        sorter.add(link.to_graph, link.graph)
        fed = f"{link.to_graph}.{link.to_input}"
        if fed_by.setdefault(fed, f"{link.graph}.{link.output}") != f"{link.graph}.{link.output}":
            raise SchemaError(
                f"graphs.{link.graph}.outputs.{link.output}.feeds", f"'{fed_by[fed]}' feeds '{fed}' already"
            )
    try:
        return list(sorter.static_order())
    except CycleError as error:
        circle = " to ".join(error.args[1])
        raise SchemaError(
            "graphs", f"`feeds` leads in a circle, from {circle}. Leave out the way back."
        ) from None


def refuse_unused_dims(dims: Collection[str], used: Collection[str], key: str) -> None:
    """Refuse a dimension under `key` that no input uses, since it is probably misspelled."""
    for dim in dims:
        if dim not in used:
            raise SchemaError(
                f"{key}.{dim}", f"no input's shape has this name.{suggestion(dim, sorted(used))}"
            )


def check_expressions(dims: Mapping[str, DimSpec], key: str) -> None:
    """Refuse a size under `key` that is text and not a valid expression."""
    for dim, size in dims.items():
        try:
            operands(size)
        except ValueError as error:
            raise SchemaError(f"{key}.{dim}", str(error)) from None


def _selected_graphs(
    base: ModelSpec, options: ArtifactOptions, per_graph: bool, key: str
) -> dict[str, ModelSpec]:
    specs = base.by_graph()
    if options.graphs:
        for name in options.graphs:
            if name not in base.graphs:
                hint = suggestion(name, base.graphs) or " The recipe has no `graphs`."
                raise SchemaError(f"{key}.graphs", f"there is no graph '{name}'.{hint}")
        return {name: specs[name] for name in options.graphs}
    # `graphs: []`, or a call or outputs of its own, make the artifact a single graph.
    if options.graphs is not None or options.call is not None or options.outputs is not None:
        return {"": replace(base, graphs={})}
    if per_graph and base.graphs:
        specs.pop("", None)
    elif "" in base.graphs:
        # Only a kind gives such a graph: the run of all its components together.
        return {"": specs[""]}
    return specs


def _check_options_fit(specs: Mapping[str, ModelSpec], options: ArtifactOptions, key: str) -> None:
    """With several graphs, an artifact may change inputs, but not add one or replace call or outputs."""
    if len(specs) > 1 and (options.call is not None or options.outputs is not None):
        raise SchemaError(key, "call and outputs describe one graph: select it with `graphs: [NAME]`")
    known = list(dict.fromkeys(name for spec in specs.values() for name in spec.inputs))
    for name, given in options.inputs.items():
        if name not in known and (given is None or len(specs) > 1):
            raise SchemaError(f"{key}.inputs.{name}", f"there is no such input.{suggestion(name, known)}")


def _merge_options(
    base: ModelSpec, graph: ModelSpec, options: ArtifactOptions, is_only_graph: bool
) -> ModelSpec:
    """One graph's spec with the artifact's keys merged over it."""
    inputs = dict(graph.inputs)
    for name, given in options.inputs.items():
        if given is None:
            inputs.pop(name, None)
        elif is_only_graph or name in inputs:
            inputs[name] = given
    dims = {"batch": 1} | base.dims | graph.dims | options.dims
    merged = replace(graph, inputs=inputs, dims=dims)
    merged = replace(merged, dims={dim: dim for dim in merged.named_dims if is_expression(dim)} | dims)
    if options.call is not None:
        merged = replace(merged, call=options.call)
    if options.outputs is not None:
        merged = replace(merged, outputs=options.outputs)
    return merged


def _within_ranges(spec: ModelSpec, exported: ModelSpec, key: str) -> ModelSpec:
    """The spec with the limits of the export that it starts from, where it has none that are narrower."""
    dims = dict(spec.dims)
    for dim, outer in exported.size_ranges.items():
        advice = "The artifact in `from` was exported for those. Widen the range there."
        size = dims[dim]
        if isinstance(size, str):
            raise SchemaError(f"{key}.{dim}", f"an expression can give sizes that are not {outer}. {advice}")
        try:
            dims[dim] = range_of(size).within(outer)
        except ValueError:
            raise SchemaError(f"{key}.{dim}", f"it has sizes that are not {outer}. {advice}") from None
    return replace(spec, dims=dims)


def _with_links_to(graphs: Mapping[str, ModelSpec], spec: ModelSpec) -> Outputs:
    """One graph's outputs, without `feeds` into graphs that the artifact leaves out."""
    if not isinstance(spec.outputs, dict):
        return spec.outputs
    inputs = {*spec.tensors, *(f"{name}.{tensor}" for name in graphs for tensor in graphs[name].tensors)}
    outputs = dict(spec.outputs)
    for name, output in spec.outputs.items():
        fed = tuple(each for each in output.fed_inputs if each in inputs)
        if fed != output.fed_inputs:
            outputs[name] = replace(output, feeds=fed or None)
    return outputs


def _used_dims(spec: ModelSpec, prefix: str) -> dict[str, DimSpec]:
    """The dims that the inputs use, sorted, and checked to have valid sizes. `prefix` starts error keys."""
    dims = spec.dims
    used = spec.named_dims
    for dim in used:
        for operand in operands(dims.get(dim)):
            # For an expression in a shape, the operand's own turn comes.
            if operand not in dims and not is_expression(dim):
                hint = suggestion(operand, sorted(dims.keys() - {dim}))
                raise SchemaError(
                    f"{prefix}dims.{dim}", f"'{operand}' in '{dims[dim]}' is no dimension.{hint}"
                )
        if dim in with_operands(operands(dims.get(dim)), dims):
            raise SchemaError(f"{prefix}dims.{dim}", f"'{dims[dim]}' leads back to '{dim}' itself")
        if dim not in dims or dims[dim] == ():
            hint = f"Add `dims: {{{dim}: SIZE}}`."
            if typo := nearest(dim, dims.keys() - used):
                hint = f"Is '{typo}' meant to be that?"
            if re.search(r"[-+*/%()]", dim):
                hint = "A shape's arithmetic takes dimensions and whole numbers, with + - * // and brackets."
            raise SchemaError(f"{prefix}dims", f"the inputs use '{dim}', which has no size. {hint}")
    kept = {dim: dims[dim] for dim in sorted(used)}
    try:
        example_sizes(kept)
    except SizeError as error:
        raise SchemaError(prefix + error.key, error.problem) from None
    return kept


def _check_tensors(spec: ModelSpec, prefix: str) -> None:
    # Not `spec.tensors`, which is a dict and would hide two tensors of one name.
    tensors = [pair for name, entry in spec.inputs.items() for pair in entry.tensors(name)]
    if (spec.inputs or prefix) and not tensors:
        raise SchemaError(f"{prefix}inputs", "none of them is a tensor: give one a shape")
    for name, count in Counter(name for name, _ in tensors).items():
        if count > 1:
            raise SchemaError(f"{prefix}inputs", f"two of them would be named '{name}' in a file")
    for name, tensor in tensors:
        if isinstance(tensor.fill, str) and tensor.fill not in spec.dims:
            raise SchemaError(
                f"{prefix}inputs.{name}.fill",
                f"'{tensor.fill}' is neither a number nor a dimension.{suggestion(tensor.fill, spec.dims)}",
            )


def _check_feeds(spec: ModelSpec, graph: str, base: ModelSpec, prefix: str) -> None:
    """Each `feeds` must name inputs: one of its own graph at most, which no other output feeds."""
    own = list(spec.tensors)
    others = [
        f"{name}.{tensor}"
        for name, other in base.by_graph().items()
        if name and name != graph
        for tensor in other.tensors
    ]
    output_by_input: dict[str, str] = {}
    for output in spec.outputs:
        key = f"{prefix}outputs.{output}.feeds"
        for fed in spec.output(output).fed_inputs:
            if fed not in own and fed not in others:
                raise SchemaError(key, f"'{fed}' is no input tensor. They are: {listing(own + others, 24)}.")
            if fed in output_by_input:
                raise SchemaError(key, f"'{output_by_input[fed]}' feeds '{fed}' already")
            if fed in own and spec.feeds[output] != fed:
                raise SchemaError(key, "an output can feed only one input of its own graph")
            output_by_input[fed] = output
