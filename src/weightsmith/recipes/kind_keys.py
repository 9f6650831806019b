"""Validating `kind`, whose options depend on its name, and the keys that go with it."""

from pathlib import Path

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.registry import kind_class, kind_names, kind_of
from weightsmith.schema.conform import SchemaError, conform
from weightsmith.schema.model import ModelSpec


def with_kind_options(spec: ModelSpec, root: Path) -> ModelSpec:
    """The spec with its kind as a mapping, in which every option has its value."""
    if spec.kind is None:
        if spec.samples is not None:
            raise SchemaError(
                "samples", "they need a `kind` to prepare them. Without one, write `inputs.NAME.data`."
            )
        return spec
    given = spec.kind if isinstance(spec.kind, dict) else {"name": spec.kind}
    if not isinstance(given.get("name"), str):
        raise SchemaError("kind.name", f"this key is required. Choose from: {', '.join(kind_names())}.")
    try:
        kind = kind_class(given["name"])
    except WeightsmithError as error:
        raise SchemaError("kind", str(error)) from None
    options = conform(given, kind.options_type, root, "kind")
    spec = msgspec.structs.replace(spec, kind=msgspec.json.decode(msgspec.json.encode(options)))
    if spec.source == "model":
        raise SchemaError("kind", "it needs a checkpoint, and the recipe has `source: model`")
    if kind.needs_model and spec.model is None:
        raise SchemaError("kind", f"{options.name} needs the recipe to have `model: {{_target_: ...}}`")
    if spec.labels and spec.samples and spec.samples.text and not (spec.samples.column or spec.label_files):
        raise SchemaError("labels", "a column needs samples.text to be a table, with samples.column")
    try:
        kind_of(spec).validate()
    except WeightsmithError as error:
        raise SchemaError("kind", str(error)) from None
    return spec
