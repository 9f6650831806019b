"""From a file's flat tensors to the arguments of the model's own call."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from weightsmith.schema.model import Input

_Kind = inspect.Parameter


class Binding:
    """An input goes to the parameter of its name. The others fill the remaining parameters in order."""

    def __init__(self, callee: Any, inputs: Mapping[str, Input]) -> None:
        self._inputs = inputs
        self._signature = _signature(callee)
        parameters = list(self._signature.parameters.values()) if self._signature else []
        kinds = [parameter.kind for parameter in parameters]
        named = {p.name for p in parameters if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)}
        slots = [p for p in parameters if p.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)]
        free = [slot for slot in slots if slot.name not in inputs]
        # The parameter or keyword that each input is given as; None stands for `*args`.
        self._targets: dict[str, str | None] = {}
        for name, spec in inputs.items():
            # A switch such as `use_cache` is often taken by `**kwargs`, behind many optional tensors.
            is_switch = spec.is_constant and not (free and free[0].default is _Kind.empty)
            if name in named or (is_switch and _Kind.VAR_KEYWORD in kinds):
                self._targets[name] = name
            elif free and not is_switch:
                self._targets[name] = free.pop(0).name
            else:
                by_position = self._signature is None or _Kind.VAR_POSITIONAL in kinds
                self._targets[name] = None if by_position else name
        rest = [name for name, target in self._targets.items() if target is None]
        by_target = {target: name for name, target in self._targets.items()}
        # Hooks and wrappers see positional arguments only, so a recipe in the call's order gives those.
        self._positional: list[str] = []
        if rest or inputs.keys() - named or _Kind.POSITIONAL_ONLY in kinds:
            for slot in slots:
                if slot.name not in by_target:
                    break
                self._positional.append(by_target[slot.name])
        self._positional += rest

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        values = {name: _nest(spec, remaining) for name, spec in self._inputs.items()}
        positional = [values.pop(name) for name in self._positional]
        return positional, {self._targets[name] or name: value for name, value in values.items()}

    def call(self, callee: Any, tensors: Sequence[torch.Tensor]) -> Any:
        """By position wherever that is the same: an exported module shows names that it doesn't take."""
        positional, keywords = self.arguments(tensors)
        if self._signature is None:
            return callee(*positional, **keywords)
        bound = self._signature.bind(*positional, **keywords)
        return callee(*bound.args, **bound.kwargs)

    def describe(self, call: str, tensors: Sequence[torch.Tensor]) -> str:
        """The signature beside what was passed, for a call that failed."""
        remaining = iter(tensors)
        passed = [
            f"{target if (target := self._targets[name]) else name}={_show(_nest(spec, remaining))}"
            + (f" (input '{name}')" if target not in (name, None) else "")
            for name, spec in self._inputs.items()
        ]
        takes = ""
        if self._signature:
            bare = [p.replace(annotation=_Kind.empty) for p in self._signature.parameters.values()]
            takes = f"\n  it takes:     {call}{inspect.Signature(bare)}"
        return f"{takes}\n  it was given: {', '.join(passed)}"


def _signature(callee: Any) -> inspect.Signature | None:
    # torch.compile and DataParallel hide the parameters behind `*args`.
    callee = (
        callee.module if isinstance(callee, torch.nn.DataParallel) else getattr(callee, "_orig_mod", callee)
    )
    try:
        return inspect.signature(callee.forward if isinstance(callee, torch.nn.Module) else callee)
    except (TypeError, ValueError):
        return None


def _nest(spec: Input, tensors: Iterator[torch.Tensor]) -> Any:
    if spec.is_constant:
        return copy.deepcopy(spec.value)
    if spec.shape is not None:
        return next(tensors)
    items = {key: _nest(child, tensors) for key, child in spec.children.items()}
    if spec.dict_ is not None:
        return items
    return tuple(items.values()) if spec.tuple_ is not None else list(items.values())


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(_show, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    return repr(value)
