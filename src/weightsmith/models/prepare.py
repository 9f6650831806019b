"""The recipe's `prepare`: the steps between loading a model and running it, such as fusing its layers."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.models.targets import call_with, instantiate
from weightsmith.schema.base import METHOD, MODEL, RESULT


def prepare(model: torch.nn.Module, steps: Sequence[str | Mapping[str, Any]]) -> torch.nn.Module:
    """The model after these steps. It is in eval mode before, and so are the modules that they add."""
    for index, step in enumerate(steps):
        key = f"prepare[{index}]"
        # The modules themselves are held, since new ones could reuse their ids.
        before = {id(module): module for module in model.modules()}
        with torch.no_grad():
            model = _run_step(model, {METHOD: step} if isinstance(step, str) else step, key)
        for module in model.modules():
            # Not `eval()`, in which some models merge weights, and would do so again.
            if id(module) not in before and hasattr(module, "training"):
                module.training = False
    return model


def _run_step(model: torch.nn.Module, step: Mapping[str, Any], key: str) -> torch.nn.Module:
    given: list[torch.nn.Module] = []
    step = _with_modules(step, model, given, key)
    if METHOD not in step:
        return _call_function(model, dict(step), given, key)

    *path, name = step[METHOD].split(".")
    owners: list[Any] = [model]
    for depth, part in enumerate(path):
        owners.append(_attribute(owners[-1], part, path[:depth], key))
    method = _attribute(owners[-1], name, path, key)
    if isinstance(method, torch.nn.Module):
        raise WeightsmithError(
            f"{key}: '{step[METHOD]}' is a submodule, not a method. To run only that, name it in `call`."
        )
    if not callable(method):
        raise WeightsmithError(f"{key}: '{step[METHOD]}' is a {type(method).__name__}, not a method")
    arguments = {argument: value for argument, value in step.items() if argument != METHOD}
    result = call_with(method, step[METHOD], arguments, key)
    if not isinstance(result, torch.nn.Module) or result is owners[-1]:
        return model
    if not path:
        return result
    if isinstance(owners[-1], torch.nn.Module):
        setattr(owners[-2], path[-1], result)
    return model


def _call_function(
    model: torch.nn.Module, step: dict[str, Any], given: list[torch.nn.Module], key: str
) -> torch.nn.Module:
    """The model is the first argument, unless `_model_` has `given` it or its submodules a place."""
    first = () if given else (model,)
    if RESULT in step:
        name = step.pop(RESULT)
        if not (isinstance(name, str) and isinstance(step.get(name), dict) and "_target_" in step[name]):
            raise WeightsmithError(f"{key}.{RESULT}: name an argument that has a `_target_`, not '{name}'")
        filled = step[name] = instantiate(step[name], f"{key}.{name}")
        if not isinstance(filled, torch.nn.Module):
            raise WeightsmithError(f"{key}.{name}: it gives a {type(filled).__name__}, not a torch.nn.Module")
        filled.eval()
        instantiate(step, key, *first)
        return filled
    result = instantiate(step, key, *first)
    # Functions such as remove_weight_norm return the layer that they were given.
    if isinstance(result, torch.nn.Module) and not any(result is each for each in given):
        return result
    return model


def _with_modules(value: Any, model: torch.nn.Module, given: list[torch.nn.Module], key: str) -> Any:
    """A step's data, with the module for each `_model_`. Those are added to `given`."""
    if isinstance(value, list):
        return [_with_modules(item, model, given, key) for item in value]
    if not isinstance(value, Mapping):
        return value
    if MODEL not in value:
        return {name: _with_modules(item, model, given, key) for name, item in value.items()}
    if len(value) > 1:
        raise WeightsmithError(f"{key}: {MODEL} stands alone as an argument, as in `net: {{{MODEL}: .}}`")
    try:
        given.append(model.get_submodule(str(value[MODEL]).strip(".")))
    except AttributeError as error:
        raise WeightsmithError(f"{key}: {MODEL} names no submodule: {error}") from None
    return given[-1]


def _attribute(owner: Any, name: str, path: list[str], key: str) -> Any:
    if hasattr(owner, name):
        return getattr(owner, name)
    described = f"'{'.'.join(path)}'" if path else "the model"
    inherited = set(dir(torch.nn.Module))
    names = [each for each in dir(owner) if each not in inherited and _is_step_or_module(owner, each)]
    hint = suggestion(name, names) if names else ""
    raise WeightsmithError(
        f"{key}: {described} ({type(owner).__name__}) has no method or submodule '{name}'.{hint} "
        "A function is written {_target_: module.function}."
    )


def _is_step_or_module(owner: Any, name: str) -> bool:
    is_submodule = isinstance(owner, torch.nn.Module) and name in dict(owner.named_children())
    return is_submodule or (name[0] != "_" and inspect.isfunction(inspect.getattr_static(owner, name, None)))
