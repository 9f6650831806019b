"""The places in a checkpoint where a model's weights may be."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import PastLimit
from weightsmith.checkpoints.pickles.numpy_objects import PickledArray
from weightsmith.checkpoints.search.roles import Role, role_of
from weightsmith.checkpoints.search.state_dicts import Flattener, inner_ema_variants, is_extra
from weightsmith.checkpoints.tree import BRANCHES, children, is_module, is_tensor, joined
from weightsmith.tensors.tensor import Tensor

_CUSTOMARY_KEY = re.compile(r"(?:^|/)(?:model|module|net|network|params|weights|ema|(?:model_)?state_dict)$")


@dataclass(frozen=True)
class Candidate:
    # Empty for the top level.
    place: str
    role: Role
    # By their names in the file. A few may be `Unreadable`.
    tensors: Mapping[str, Any] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(self.tensors.values()) if isinstance(tensor, Tensor))


def tensor_groups(tree: Any, ignore: Collection[str] = ()) -> list[Candidate]:
    """Every state dict, module and list of tensors outside the optimizer, with what it seems to be."""
    flattener = Flattener(ignore)
    seen: set[tuple[int, Role]] = set()

    def search(node: Any, place: str, role: Role, depth: int) -> list[Candidate]:
        if (id(node), role) in seen or (place and place in ignore):
            return []
        seen.add((id(node), role))
        if depth > limits.NESTING:
            raise PastLimit(limits.NESTING, "levels of nesting")
        if is_module(node) or is_tensor(node):
            return _groups(place, role, flattener.entries(node, place))
        inside = children(node)
        flattener.spend(len(inside) // 8)
        own: dict[str, Any] = {}
        nested: list[Candidate] = []
        has_optimizer = False
        for key, value in inside.items():
            if is_tensor(value):
                own[key] = value
            elif isinstance(value, BRANCHES) and value and not is_extra(key):
                inner = role_of(key, value)
                has_optimizer |= inner == "optimizer"
                if inner != "optimizer":
                    inner = role if inner == "weights" else inner
                    nested += search(value, joined(place, "/", key[:200]), inner, depth + 1)
        if not own or ((nested or has_optimizer) and _are_bookkeeping(own, nested)):
            return nested
        unnamed = isinstance(node, list | tuple) and place
        return _groups(place, "other" if unnamed else role, own) + nested

    return [] if role_of("", tree) == "optimizer" else search(tree, "", "weights", 0)


def likeliest(groups: list[Candidate]) -> list[Candidate]:
    """The groups that the user has to choose between. Masks, metrics and the like count only if alone."""
    likely = [group for group in groups if holds_weights(group)]
    if any(not _is_numpy(group) for group in likely):
        likely = [group for group in likely if not _is_numpy(group) or _has_customary_key(group)]
    names = {frozenset(group.tensors) for group in likely}
    shapes = {shape for group in likely for shape in _shapes(group)}

    def is_misnamed(group: Candidate) -> bool:
        """A callback may keep a second version of the weights, and `mask` may be a model's mask head."""
        if group.role == "mask":
            return bool(shapes) and not _shapes(group) <= shapes
        return group.role == "other" and frozenset(group.tensors) in names

    likely += [
        replace(group, role="weights") for group in groups if _looks_trained(group) and is_misnamed(group)
    ]
    likely = likely or [group for group in groups if group.role in ("weights", "ema")] or groups
    # The same tensors under two keys are one candidate, not two.
    distinct: dict[tuple[Any, ...], Candidate] = {}
    for group in likely:
        distinct.setdefault(tuple(group.tensors.items()), group)
    return list(distinct.values())


def holds_weights(group: Candidate) -> bool:
    return group.role in ("weights", "ema") and _looks_trained(group)


def _groups(place: str, role: Role, entries: dict[str, Any]) -> list[Candidate]:
    tensors = {name: value for name, value in entries.items() if is_tensor(value)}
    if variants := inner_ema_variants(tensors):
        return [
            Candidate(joined(place, "/", name), "ema" if name == "model_ema" else role, variant)
            for name, variant in variants.items()
        ]
    return [Candidate(place, role, tensors)] if tensors else []


def _are_bookkeeping(own: dict[str, Any], nested: list[Candidate]) -> bool:
    """Whether tensors that stand beside state dicts are such as a loss or a generator's state."""
    if any("." in name or name in ("weight", "bias") for name in own):
        return False
    size = sum(tensor.nbytes for tensor in own.values() if isinstance(tensor, Tensor) and _is_trained(tensor))
    return size < max(1, sum(group.nbytes for group in nested if group.role in ("weights", "ema")))


def _is_trained(tensor: Any) -> bool:
    return not isinstance(tensor, Tensor) or (tensor.dtype.kind in ("float", "complex") and tensor.size > 1)


def _has_customary_key(group: Candidate) -> bool:
    return _CUSTOMARY_KEY.search(group.place) is not None


def _shapes(group: Candidate) -> set[tuple[int, ...]]:
    return {tensor.shape for tensor in group.tensors.values() if isinstance(tensor, Tensor)}


def _looks_trained(group: Candidate) -> bool:
    return _has_customary_key(group) or any(
        _is_trained(tensor) or name.endswith(("weight", "bias")) for name, tensor in group.tensors.items()
    )


def _is_numpy(group: Candidate) -> bool:
    return all(isinstance(tensor, PickledArray) for tensor in group.tensors.values())
