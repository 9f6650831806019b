"""The key `dynamic`: which of the named dimensions a file takes at any size."""

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.schema.dims import with_operands
from weightsmith.schema.model import ModelSpec

Dynamic = bool | tuple[str, ...]


def dynamic_dims(dynamic: Dynamic, spec: ModelSpec) -> list[str]:
    """An expression and the dimensions that it follows are dynamic together."""
    if isinstance(dynamic, bool):
        return spec.named_dims if dynamic else []
    free = set(with_operands(dynamic, spec.dims))
    return [dim for dim in spec.named_dims if free.intersection(with_operands([dim], spec.dims))]


def refuse_unknown_dims(dynamic: Dynamic, spec: ModelSpec) -> None:
    known = [dim for graph in spec.by_graph().values() for dim in graph.named_dims]
    for dim in dynamic if known and isinstance(dynamic, tuple) else ():
        if dim not in known:
            raise WeightsmithError(f"dynamic: no input's shape has the name '{dim}'.{suggestion(dim, known)}")
