"""Turns a part of a checkpoint's tree into the flat state dict that it stands for."""

from collections.abc import Collection
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.search.roles import role_of
from weightsmith.checkpoints.tree import Inert, children, holds_tensors, is_module, is_tensor, joined

_EMA_PREFIX = "model_ema."
# The pickled objects that stand for a value. No loader could use a copy of another one without its class.
_VALUE_CLASSES = ("numpy.", "pathlib.", "builtins.set", "torch.Size", "torch.device")


def is_extra(key: str) -> bool:
    """Whether a module would have put an entry that is not a tensor under this key."""
    return key.endswith("_extra_state") or "_packed_params" in key or "_all_weight_values." in key


def is_module_state(key: str) -> bool:
    """Whether an entry that is not a tensor is a module's, so that a strict load wants it."""
    return is_extra(key) or "." in key


def belongs_to_weights(key: str, value: Any) -> bool:
    """Whether an entry is a module's. Others, such as `epoch`, were added to its state dict by hand."""
    return is_tensor(value) or is_module_state(key)


def plain_entries(node: Any) -> dict[str, Any]:
    """The plain data directly among the tensors of a dict, apart from a module's or an optimizer's."""
    entries = children(node)
    if not isinstance(node, dict) or not any(map(is_tensor, entries.values())):
        return {}
    return {
        key: value
        for key, value in entries.items()
        if _is_data(value)
        and not is_module_state(key)
        and role_of(key, value) != "optimizer"
        and not holds_tensors(value)
    }


def _is_data(value: Any) -> bool:
    if isinstance(value, Inert):
        return value.kind.startswith(_VALUE_CLASSES)
    return not is_tensor(value)


class Flattener:
    """Makes flat state dicts, leaving out the places in `skipped`.

    It counts its work over all calls, because a few shared dicts can stand for billions of names.
    """

    def __init__(self, skipped: Collection[str] = ()) -> None:
        self._skipped = skipped
        self._allowance = 4 * limits.TENSORS

    def entries(self, node: Any, place: str) -> dict[str, Any]:
        """Tensors and extras by name. Nested dicts and modules contribute dotted names."""
        if is_tensor(node):
            return {place.rpartition("/")[2] or "tensor": node}
        flat: dict[str, Any] = {}
        self._add(flat, node, "", place, 0)
        return flat

    def spend(self, count: int) -> None:
        """Count `count` entries as visited, and raise PastLimit once there are too many."""
        self._allowance -= count
        if self._allowance < 0:
            raise PastLimit(limits.TENSORS, "tensors")

    def _add(self, flat: dict[str, Any], node: Any, prefix: str, place: str, depth: int) -> None:
        if depth > limits.NESTING:
            raise PastLimit(limits.NESTING, "levels of nesting")
        entries = children(node)
        self.spend(len(entries) + 1)
        in_module = is_module(node)
        unsaved = _non_persistent_buffers(node) if in_module else ()
        # Plain values are kept only where they stand directly beside the tensors.
        is_state_dict = depth == 0 and any(map(is_tensor, entries.values()))
        for key, value in entries.items():
            name = joined(prefix, ".", key)
            if key in unsaved or (self._skipped and joined(place, "/", key) in self._skipped):
                continue
            if is_tensor(value) or is_extra(key):
                if name in flat:
                    raise Malformed(f"two of its tensors would be named {name!r}")
                flat[name] = value
            elif in_module:
                self._add(flat, value, name, joined(place, "/", key), depth + 1)
            elif not self._holds_tensors(value):
                if is_state_dict:
                    flat[name] = value
            elif role_of(key, value) != "optimizer":
                self._add(flat, value, name, joined(place, "/", key), depth + 1)

    def _holds_tensors(self, value: Any) -> bool:
        seen: set[int] = set()
        holds = holds_tensors(value, seen)
        self.spend(len(seen))
        return holds


def inner_ema_variants(entries: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Split a state dict that has its EMA weights inside. The result is empty for any other.

    Stable Diffusion keeps the average of `model.a.b` in the same dict, as `model_ema.ab`. The variant
    `no_ema` is the dict without the averages, and `model_ema` has them in place of the raw weights.
    """
    if not any(name.startswith(_EMA_PREFIX) for name in entries):
        return {}
    raw = {name: value for name, value in entries.items() if not name.startswith(_EMA_PREFIX)}
    averaged = {}
    for name in raw:
        if name.startswith("model."):
            inner = name.removeprefix("model.")
            for spelling in (inner.replace(".", ""), inner, f"module.{inner}"):
                if _EMA_PREFIX + spelling in entries:
                    averaged[name] = entries[_EMA_PREFIX + spelling]
    if not averaged:
        return {}
    return {"no_ema": raw, "model_ema": raw | averaged}


def _non_persistent_buffers(module: Inert) -> Collection[str]:
    names = children(module.attributes.get("_non_persistent_buffers_set")).values()
    return {name for name in names if isinstance(name, str) and name in module.attributes["_buffers"]}
