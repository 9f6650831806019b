"""`format: native` for a model with components: each is written by itself, and cast only if it can take it.

Planning imports this module, so NumPy and torch are imported inside the functions.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.checkpoints.components import components_of, of_component
from weightsmith.formats.base import Details
from weightsmith.models.kinds.base import NativeStorage, NoSignatureError
from weightsmith.models.kinds.components import ComponentKind
from weightsmith.schema.artifact import ArtifactOptions

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.tensors.weights import Weights


def overflowing(materials: Materials) -> tuple[str, ...]:
    """The components that give wrong results in float16. There are none if the model can't be run."""
    from weightsmith.checks.overflow import overflowing_components

    session, kind, weights = materials.session(), _kind(materials), materials.weights()
    try:
        session.signature()
    except NoSignatureError:
        return ()
    materials.progress("trying float16")
    is_source = materials.has_source_weights
    with nullcontext(session.reference()) if is_source else session.with_weights(weights) as model:
        names = overflowing_components(session, model, kind, weights)
    if names:
        advice = kind.float32_advice()
        message = f"{' and '.join(names)} would overflow in float16, and so stayed in float32. {advice}"
        materials.warn("kept-in-float32", message.strip())
    return tuple(names)


def in_float32(weights: Weights, components: Collection[str]) -> Weights:
    """The weights, with these components' in float32."""
    from weightsmith.transforms.cast import cast

    chosen = {name: tensor for name, tensor in weights.items() if name.partition(".")[0] in components}
    widened, _ = cast(weights.with_tensors(chosen), ArtifactOptions(format="native", dtype="float32"))
    return weights.with_tensors(dict(weights) | dict(widened))


def write(
    weights: Weights, wide: Collection[str], materials: Materials, path: Path, storage: NativeStorage
) -> Details:
    """Write the folder. `wide` are the components that have stayed in float32."""
    kind = _kind(materials)
    names = components_of(weights, kind.components())
    kind.store_configuration(path, names, wide)

    def store(name: str) -> Details:
        kind.store_component(name, of_component(weights, name), path, materials.threads, storage)
        return {}

    for name in names:
        condition = "float32" if name in wide else ""
        materials.write_part(name, name, condition, partial(store, name), path, may_link=True)
    details: Details = {"components": names}
    if wide:
        details["in_float32"] = list(wide)
    return details


def check(weights: Weights, wide: Collection[str], materials: Materials, path: Path) -> None:
    """Raise CheckError unless the folder's other files are those for these weights."""
    kind = _kind(materials)
    kind.check_configuration(path, components_of(weights, kind.components()), wide)


def _kind(materials: Materials) -> ComponentKind[Any]:
    kind = materials.kind()
    assert isinstance(kind, ComponentKind)
    return kind
