"""`envelope.optimizer`: the state of an optimizer that has not yet taken a step."""

from collections.abc import Mapping
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.targets import instantiate, user_code
from weightsmith.models.torch_interop import from_state_dict

_KEY = "envelope.optimizer"
# Settings that loading would fill in too, but that every supported torch writes.
_ESTABLISHED = frozenset({
    "amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable", "foreach", "fused",
    "maximize", "momentum", "nesterov",
})  # fmt: skip


def fresh_optimizer_state(target: Mapping[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """A new optimizer's state over all the module's parameters, as plain data for any version of torch."""
    optimizer = instantiate(target, _KEY, list(module.parameters()))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise WeightsmithError(
            f"{_KEY}: {target['_target_']} returned a {type(optimizer).__name__}, not a torch.optim.Optimizer"
        )
    with user_code(f"{_KEY}: saving its state"):
        state = optimizer.state_dict()
        groups = state["param_groups"]
        optional = {key for group in groups for key in group} - _ESTABLISHED - {"params", *target}
        # Releases of torch add settings, and fill them in when they load a state that lacks them.
        implied = {key for key in optional if _is_filled_in(optimizer, state, key)}
    state["param_groups"] = [_normalized_group(group, implied) for group in groups]
    plain: dict[str, Any] = from_state_dict({"state": state}).extras["state"]
    return plain


def _is_filled_in(optimizer: torch.optim.Optimizer, state: dict[str, Any], key: str) -> bool:
    """Whether loading the state without this setting gives the setting the same value."""
    groups = state["param_groups"]
    without = [{name: value for name, value in group.items() if name != key} for group in groups]
    try:
        optimizer.load_state_dict(state | {"param_groups": without})
    except KeyError:
        return False
    return all(
        key in loaded and repr(loaded[key]) == repr(group.get(key))
        for loaded, group in zip(optimizer.param_groups, groups, strict=True)
    )


def _normalized_group(group: dict[str, Any], left_out: set[str]) -> dict[str, Any]:
    """A parameter group with its keys sorted, and without the settings in `left_out`."""
    normalized = {}
    for key in sorted(group.keys() - left_out):
        value = group[key]
        # Some versions keep `betas` as the list that they were given, and others make it a tuple.
        if isinstance(value, list) and key not in ("params", "param_names"):
            value = tuple(value)
        normalized[key] = value
    return normalized
