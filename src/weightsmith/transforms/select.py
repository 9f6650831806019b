"""`keep` and `drop`, and the globs over tensor names that other keys use too."""

import fnmatch
import re
from collections.abc import Collection, Iterable

from weightsmith.errors import WeightsmithError, listing, nearest
from weightsmith.tensors.weights import Weights


def matching(names: Collection[str], globs: Iterable[str], key: str | None = None) -> set[str]:
    """The names that any glob matches. Given the recipe's `key`, a glob that matches none is an error."""
    matched: set[str] = set()
    for glob in globs:
        pattern = re.compile(fnmatch.translate(glob))
        hits = [name for name in names if name == glob or pattern.match(name)]
        if not hits and key is not None:
            raise WeightsmithError(f"{key}: '{glob}' matches no tensor.{_hint(glob, names)}")
        matched.update(hits)
    return matched


def select(weights: Weights, keep: Collection[str], drop: Collection[str]) -> Weights:
    """The tensors and extras that match a glob of `keep`, if it has any, and no glob of `drop`."""
    if not keep and not drop:
        return weights
    names = [*weights, *weights.extras]
    kept = set(names)
    if keep:
        kept = matching(names, keep, "keep")
    kept -= matching(names, drop, "drop")
    tensors = {name: tensor for name, tensor in weights.items() if name in kept}
    if not tensors:
        raise WeightsmithError("keep and drop leave no tensor")
    extras = {name: value for name, value in weights.extras.items() if name in kept}
    return Weights(tensors, weights.metadata, extras)


def _hint(glob: str, names: Collection[str]) -> str:
    if any(name.startswith(f"{glob}.") for name in names):
        return f" Did you mean '{glob}.*'?"
    modules = dict.fromkeys(f"{name.split('.')[0]}.*" for name in names if "." in name)
    if match := nearest(glob, [*modules, *list(names)[:2000]]):
        return f" Did you mean '{match}'?"
    return f" The tensors are {listing(names)}."
