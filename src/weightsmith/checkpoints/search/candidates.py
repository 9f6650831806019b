"""The places in a checkpoint where a model's weights may be."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import PastLimit
from weightsmith.checkpoints.pickles.numpy_objects import PickledArray
from weightsmith.checkpoints.search.roles import Role, role_of, role_within
from weightsmith.checkpoints.search.state_dicts import Flattener, inner_ema_variants, is_extra
from weightsmith.checkpoints.tree import BRANCHES, children, is_module, is_tensor, joined
from weightsmith.tensors.tensor import Tensor

_CUSTOMARY_KEY = re.compile(r"(?:^|/)(?:model|module|net|network|params|weights|ema|(?:model_)?state_dict)$")


@dataclass(frozen=True)
class WeightsCandidate:
    """A group of tensors at one place in a checkpoint, and what it seems to be."""

    # Empty for the top level.
    place: str
    role: Role
    # By their names in the file. A few may be `Unreadable`.
    tensors: Mapping[str, Any] = field(repr=False)

    @property
    def nbytes(self) -> int:
        """The size of the elements, counting a tied tensor once."""
        return sum(tensor.nbytes for tensor in set(self.tensors.values()) if isinstance(tensor, Tensor))

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {tensor.shape for tensor in self.tensors.values() if isinstance(tensor, Tensor)}


def tensor_groups(tree: Any, ignore: Collection[str] = ()) -> list[WeightsCandidate]:
    """Every state dict, module and list of tensors outside the optimizer and the places in `ignore`."""
    if role_of("", tree) == "optimizer":
        return []
    return _GroupSearch(ignore).groups_under(tree, "", "weights", 0)


def likeliest(groups: list[WeightsCandidate]) -> list[WeightsCandidate]:
    """The groups that the user has to choose between. Masks, metrics and the like count only if alone."""
    likely = [group for group in groups if holds_weights(group)]
    # Beside torch tensors, NumPy arrays are weights only under a key that says so.
    if not all(map(_is_numpy, likely)):
        likely = [group for group in likely if not _is_numpy(group) or _has_customary_key(group)]
    likely += _misnamed_weights(groups, likely)
    if not likely:
        likely = [group for group in groups if group.role in ("weights", "ema")]
    if not likely:
        likely = groups
    # The same tensors under two keys are one candidate, not two.
    distinct: dict[tuple[Any, ...], WeightsCandidate] = {}
    for group in likely:
        distinct.setdefault(tuple(group.tensors.items()), group)
    return list(distinct.values())


def holds_weights(group: WeightsCandidate) -> bool:
    """Whether both the group's role and its content suggest a model's weights."""
    return group.role in ("weights", "ema") and _looks_trained(group)


class _GroupSearch:
    """One walk through a tree. It visits a shared node once for each role, and is held to the limits."""

    def __init__(self, ignore: Collection[str]) -> None:
        self._ignore = ignore
        self._flattener = Flattener(ignore)
        self._seen: set[tuple[int, Role]] = set()

    def groups_under(self, node: Any, place: str, role: Role, depth: int) -> list[WeightsCandidate]:
        if (id(node), role) in self._seen or (place and place in self._ignore):
            return []
        self._seen.add((id(node), role))
        if depth > limits.NESTING:
            raise PastLimit(limits.NESTING, "levels of nesting")
        if is_module(node) or is_tensor(node):
            return _as_groups(place, role, self._flattener.entries(node, place))

        entries = children(node)
        self._flattener.spend(len(entries) // 8)
        tensors: dict[str, Any] = {}
        nested: list[WeightsCandidate] = []
        has_optimizer = False
        for key, value in entries.items():
            if is_tensor(value):
                tensors[key] = value
            elif isinstance(value, BRANCHES) and value and not is_extra(key):
                inner_role = role_within(role, key, value)
                if inner_role == "optimizer":
                    has_optimizer = True
                else:
                    nested += self.groups_under(value, joined(place, "/", key[:200]), inner_role, depth + 1)

        if not tensors or ((nested or has_optimizer) and _are_bookkeeping(tensors, nested)):
            return nested
        if place and isinstance(node, list | tuple):
            # Tensors without names are no state dict.
            role = "other"
        return _as_groups(place, role, tensors) + nested


def _as_groups(place: str, role: Role, entries: dict[str, Any]) -> list[WeightsCandidate]:
    """The tensors among `entries` as one group, or as two if their EMA weights are in the same dict."""
    tensors = {name: value for name, value in entries.items() if is_tensor(value)}
    if not tensors:
        return []
    if variants := inner_ema_variants(tensors):
        return [
            WeightsCandidate(joined(place, "/", "no_ema"), role, variants["no_ema"]),
            WeightsCandidate(joined(place, "/", "model_ema"), "ema", variants["model_ema"]),
        ]
    return [WeightsCandidate(place, role, tensors)]


def _misnamed_weights(
    groups: list[WeightsCandidate], likely: list[WeightsCandidate]
) -> list[WeightsCandidate]:
    """The groups that are weights though their keys say otherwise.

    A callback may keep a second version of the weights, and `mask` may be a model's mask head.
    """
    names = {frozenset(group.tensors) for group in likely}
    shapes = {shape for group in likely for shape in group.shapes}
    misnamed = []
    for group in groups:
        is_mask_head = group.role == "mask" and bool(shapes) and not group.shapes <= shapes
        is_second_version = group.role == "other" and frozenset(group.tensors) in names
        if (is_mask_head or is_second_version) and _looks_trained(group):
            misnamed.append(replace(group, role="weights"))
    return misnamed


def _are_bookkeeping(tensors: dict[str, Any], nested: list[WeightsCandidate]) -> bool:
    """Whether the tensors beside some state dicts are the training loop's, such as a loss or an RNG state."""
    if any("." in name or name in ("weight", "bias") for name in tensors):
        return False
    size = sum(
        tensor.nbytes
        for tensor in tensors.values()
        if isinstance(tensor, Tensor) and _may_be_parameter(tensor)
    )
    weights_size = sum(group.nbytes for group in nested if group.role in ("weights", "ema"))
    return size < max(1, weights_size)


def _may_be_parameter(tensor: Any) -> bool:
    """True for floats that are not scalars, and for an `Unreadable`, of which nothing is known."""
    return not isinstance(tensor, Tensor) or (tensor.dtype.kind in ("float", "complex") and tensor.size > 1)


def _has_customary_key(group: WeightsCandidate) -> bool:
    return _CUSTOMARY_KEY.search(group.place) is not None


def _looks_trained(group: WeightsCandidate) -> bool:
    return _has_customary_key(group) or any(
        _may_be_parameter(tensor) or name.endswith(("weight", "bias"))
        for name, tensor in group.tensors.items()
    )


def _is_numpy(group: WeightsCandidate) -> bool:
    return all(isinstance(tensor, PickledArray) for tensor in group.tensors.values())
