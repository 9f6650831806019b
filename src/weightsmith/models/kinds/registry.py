"""Finding a kind by name."""

from typing import Any

from weightsmith.models.kinds.base import KindSource, ModelKind
from weightsmith.registry import Registry
from weightsmith.schema.model import ModelSpec

BUILT_IN = {
    "transformers": "weightsmith.models.kinds.transformers.kind:TransformersKind",
    "diffusers": "weightsmith.models.kinds.diffusers.kind:DiffusersKind",
    "timm": "weightsmith.models.kinds.timm:TimmKind",
    "lightning": "weightsmith.models.kinds.lightning:LightningKind",
    "ultralytics": "weightsmith.models.kinds.ultralytics.kind:UltralyticsKind",
}

KINDS: Registry[ModelKind[Any]] = Registry(
    "kind", ModelKind, "weightsmith.plugin.ModelKind", group="weightsmith.kinds", built_in=BUILT_IN
)
kind_class = KINDS.load
kind_names = KINDS.names
installed_kinds = KINDS.installed


def kind_of(spec: ModelSpec, source: KindSource | None = None) -> ModelKind[Any]:
    """The recipe's kind. Without `source`, it only answers what planning asks."""
    kind_type = kind_class(spec.kind_name) if spec.kind_name else ModelKind
    kind = kind_type(spec)
    if source is not None:
        kind.source = source
    return kind
