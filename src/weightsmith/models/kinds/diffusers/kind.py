"""`kind: diffusers`."""

from weightsmith.models.kinds.base import ModelKind
from weightsmith.schema.kind import KindOptions


class DiffusersKind(ModelKind[KindOptions]):
    """A diffusers pipeline."""
