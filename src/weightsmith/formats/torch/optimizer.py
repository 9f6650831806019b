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
    """Plain data over all the module's parameters, in a form that doesn't change with torch's version."""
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
    state["param_groups"] = [
        {key: _settled(key, group[key]) for key in sorted(group) if key not in implied} for group in groups
    ]
    plain: dict[str, Any] = from_state_dict({"state": state}).extras["state"]
    return plain


def _is_filled_in(optimizer: torch.optim.Optimizer, state: dict[str, Any], key: str) -> bool:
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


def _settled(key: str, value: Any) -> Any:
    """Some versions keep `betas` as the list that they were given, and others make it a tuple."""
    return tuple(value) if isinstance(value, list) and key not in ("params", "param_names") else value
