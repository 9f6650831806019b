"""`kind: transformers`, with all that its folder's consumers need."""

from __future__ import annotations

from weightsmith.models.kinds.side_files import SIDE_FILES
from weightsmith.models.kinds.transformers.kind import TransformersKind


class CompleteKind(TransformersKind):
    """A transformers model with its side files."""

    def file_patterns(self) -> tuple[str, ...]:
        return (*super().file_patterns(), SIDE_FILES)
