"""Merges an artifact's call, inputs, dims, outputs and graphs over the recipe's."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from weightsmith.errors import nearest, suggestion
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.conform import SchemaError
from weightsmith.schema.dims import DimSpec, SizeError, example_sizes, operands, with_operands
from weightsmith.schema.model import GraphSpec, Input, ModelSpec


def artifact_spec(base: ModelSpec, options: ArtifactOptions, per_graph: bool, key: str) -> ModelSpec:
    """The spec for one artifact.

    A format that writes a file for each graph (`per_graph`) gets either the named graphs or the recipe's own
    call, never both.
    """
    specs = _selected(base, options, per_graph, key)
    if len(specs) > 1 and (options.call is not None or options.outputs is not None):
        raise SchemaError(key, "call and outputs describe one graph: select it with `graphs: [NAME]`")
    known = list(dict.fromkeys(name for spec in specs.values() for name in spec.inputs))
    for name, given in options.inputs.items():
        if name not in known and (given is None or len(specs) > 1):
            raise SchemaError(f"{key}.inputs.{name}", f"there is no such input.{suggestion(name, known)}")
    check_expressions(options.dims, f"{key}.dims")
    merged = {}
    for name, spec in specs.items():
        own = {k: given for k, given in options.inputs.items() if len(specs) == 1 or k in spec.inputs}
        merged[name] = replace(
            spec,
            call=spec.call if options.call is None else options.call,
            inputs={k: given for k, given in (spec.inputs | own).items() if given is not None},
            dims={"batch": 1} | base.dims | spec.dims | options.dims,
            outputs=spec.outputs if options.outputs is None else options.outputs,
        )
    refuse_unused_dims(
        options.dims, {dim for spec in merged.values() for dim in spec.named_dims}, f"{key}.dims"
    )
    for name, spec in merged.items():
        where = f"graphs.{name}." if name else ""
        _check_tensors(spec, where)
        _check_feeds(spec, where if options.outputs is None else f"{key}.")
        merged[name] = replace(spec, dims=_used_dims(spec, where))
    graphs = {name: GraphSpec(s.inputs, s.call, s.dims, s.outputs) for name, s in merged.items() if name}
    return replace(merged.get("") or replace(base, call=None, inputs={}, dims={}, outputs=()), graphs=graphs)


def refuse_unused_dims(dims: Collection[str], used: Collection[str], key: str) -> None:
    for dim in dims:
        if dim not in used:
            raise SchemaError(
                f"{key}.{dim}", f"no input's shape has this name.{suggestion(dim, sorted(used))}"
            )


def _selected(base: ModelSpec, options: ArtifactOptions, per_graph: bool, key: str) -> dict[str, ModelSpec]:
    specs = base.by_graph()
    for name in options.graphs or ():
        if name not in base.graphs:
            known = suggestion(name, base.graphs) or " The recipe has no `graphs`."
            raise SchemaError(f"{key}.graphs", f"there is no graph '{name}'.{known}")
    if options.graphs:
        return {name: specs[name] for name in options.graphs}
    if options.graphs is not None or options.call is not None or options.outputs is not None:
        return {"": replace(base, graphs={})}
    return {name: spec for name, spec in specs.items() if name or not (per_graph and base.graphs)}


def check_expressions(dims: Mapping[str, DimSpec], key: str) -> None:
    for dim, size in dims.items():
        try:
            operands(size)
        except ValueError as error:
            raise SchemaError(f"{key}.{dim}", str(error)) from None


def _used_dims(spec: ModelSpec, where: str) -> dict[str, DimSpec]:
    dims, used = spec.dims, spec.named_dims
    for dim in used:
        for other in operands(dims.get(dim)):
            if other not in dims:
                hint = suggestion(other, sorted(dims.keys() - {dim}))
                raise SchemaError(f"{where}dims.{dim}", f"'{other}' in '{dims[dim]}' is no dimension.{hint}")
        if dim in with_operands(operands(dims.get(dim)), dims):
            raise SchemaError(f"{where}dims.{dim}", f"'{dims[dim]}' leads back to '{dim}' itself")
        if dims.get(dim, ()) == ():
            typo = nearest(dim, dims.keys() - used)
            hint = f"Is '{typo}' meant to be that?" if typo else f"Add `dims: {{{dim}: SIZE}}`."
            raise SchemaError(f"{where}dims", f"the inputs use '{dim}', which has no size. {hint}")
    kept = {dim: dims[dim] for dim in sorted(used)}
    try:
        example_sizes(kept)
    except SizeError as error:
        key, _, problem = str(error).partition(": ")
        raise SchemaError(where + key, problem) from None
    return kept


def _check_tensors(spec: ModelSpec, where: str) -> None:
    leaves: list[tuple[str, Input]] = [
        leaf for key, each in spec.inputs.items() for leaf in each.tensors(key)
    ]
    if (spec.inputs or where) and not leaves:
        raise SchemaError(f"{where}inputs", "none of them is a tensor: give one a shape")
    for name, count in Counter(name for name, _ in leaves).items():
        if count > 1:
            raise SchemaError(f"{where}inputs", f"two of them would be named '{name}' in a file")
    for name, leaf in leaves:
        if isinstance(leaf.fill, str) and leaf.fill not in spec.dims:
            raise SchemaError(
                f"{where}inputs.{name}.fill",
                f"'{leaf.fill}' is neither a number nor a dimension.{suggestion(leaf.fill, spec.dims)}",
            )


def _check_feeds(spec: ModelSpec, where: str) -> None:
    feeders: dict[str, str] = {}
    for name, fed in spec.feeds.items():
        key = f"{where}outputs.{name}.feeds"
        if fed not in spec.tensors:
            raise SchemaError(key, f"'{fed}' is no input tensor. They are: {', '.join(spec.tensors)}.")
        if feeders.setdefault(fed, name) != name:
            raise SchemaError(key, f"'{feeders[fed]}' feeds '{fed}' already")
