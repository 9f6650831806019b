"""Finding a kind by name."""

import pkgutil
from functools import cache
from typing import Any

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.models.kinds.base import KindSource, ModelKind
from weightsmith.schema.model import ModelSpec

ENTRY_POINT_GROUP = "weightsmith.kinds"

BUILT_IN = {
    "transformers": "weightsmith.models.kinds.transformers.kind:TransformersKind",
    "timm": "weightsmith.models.kinds.timm:TimmKind",
    "lightning": "weightsmith.models.kinds.lightning:LightningKind",
    "ultralytics": "weightsmith.models.kinds.ultralytics.kind:UltralyticsKind",
}


@cache
def installed_kinds() -> dict[str, tuple[str, str]]:
    """Other packages' kinds: each name's `module:Class` and distribution."""
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: (point.value, point.dist.name if point.dist else "") for point in points}


def kind_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *installed_kinds()]))


@cache
def kind_class(name: str) -> type[ModelKind[Any]]:
    if name not in BUILT_IN and name not in installed_kinds():
        raise WeightsmithError(f"unknown kind '{name}'.{suggestion(name, kind_names())}")
    location = BUILT_IN.get(name) or installed_kinds()[name][0]
    try:
        found = pkgutil.resolve_name(location)
    except (Exception, SystemExit) as error:
        raise WeightsmithError(f"the kind '{name}' ({location}) fails to import: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, ModelKind)):
        raise WeightsmithError(f"the kind '{name}' ({location}) is not a weightsmith.plugin.ModelKind")
    return found


def kind_of(spec: ModelSpec, source: KindSource | None = None) -> ModelKind[Any]:
    """The recipe's kind. Without `source`, it only answers what planning asks."""
    kind = (kind_class(spec.kind_name) if spec.kind_name else ModelKind)(spec)
    if source is not None:
        kind.source = source
    return kind
