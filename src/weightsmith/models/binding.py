"""From a file's flat tensors to the arguments of the model's own call."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch

from weightsmith.models.torch_internals import uncompiled
from weightsmith.schema.model import Input


class Binding:
    """Which parameter of a call each of the recipe's inputs goes to.

    An input goes to the parameter of its name. The others fill the remaining parameters in order.
    """

    def __init__(self, callee: Any, inputs: Mapping[str, Input]) -> None:
        self._inputs = inputs
        self._signature = _signature(callee)
        parameters = _Parameters(self._signature)
        # The parameter or keyword that each input is given as. None stands for `*args`.
        self._targets = _assign_targets(inputs, parameters)
        # The inputs that are passed by position, in order.
        self._positional = _positional_inputs(self._targets, parameters)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for these flat tensors, nested as the recipe says."""
        remaining = iter(tensors)
        values = {name: _nest(spec, remaining) for name, spec in self._inputs.items()}
        positional = [values.pop(name) for name in self._positional]
        return positional, {self._targets[name] or name: value for name, value in values.items()}

    def call(self, callee: Any, tensors: Sequence[torch.Tensor]) -> Any:
        """Call `callee`, by position where possible: an exported module shows names that it doesn't take."""
        positional, keywords = self.arguments(tensors)
        if self._signature is None:
            return callee(*positional, **keywords)
        bound = self._signature.bind(*positional, **keywords)
        return callee(*bound.args, **bound.kwargs)

    def describe(self, call: str, tensors: Sequence[torch.Tensor]) -> str:
        """The signature beside what was passed, for the message of a call that failed."""
        remaining = iter(tensors)
        passed = []
        for name, spec in self._inputs.items():
            target = self._targets[name] or name
            argument = f"{target}={_describe_value(_nest(spec, remaining))}"
            if target != name:
                argument += f" (input '{name}')"
            passed.append(argument)
        text = ""
        if self._signature:
            parameters = self._signature.parameters.values()
            untyped = [parameter.replace(annotation=Parameter.empty) for parameter in parameters]
            text = f"\n  it takes:     {call}{inspect.Signature(untyped)}"
        return f"{text}\n  it was given: {', '.join(passed)}"


class _Parameters:
    """What a callee's signature accepts. One without a signature is taken to accept `*args`."""

    def __init__(self, signature: inspect.Signature | None) -> None:
        parameters = list(signature.parameters.values()) if signature else []
        kinds = {parameter.kind for parameter in parameters}
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.names = {parameter.name for parameter in parameters if parameter.kind not in variadic}
        self.positional = [parameter for parameter in parameters if parameter.kind in positional]
        self.has_positional_only = Parameter.POSITIONAL_ONLY in kinds
        self.takes_args = signature is None or Parameter.VAR_POSITIONAL in kinds
        self.takes_kwargs = Parameter.VAR_KEYWORD in kinds


def _signature(callee: Any) -> inspect.Signature | None:
    # torch.compile and DataParallel hide the parameters behind `*args`.
    callee = callee.module if isinstance(callee, torch.nn.DataParallel) else uncompiled(callee)
    if isinstance(callee, torch.nn.Module):
        callee = callee.forward
    try:
        return inspect.signature(callee)
    except (TypeError, ValueError):
        # Functions written in C and TorchScript's methods may have none.
        return None


def _assign_targets(inputs: Mapping[str, Input], parameters: _Parameters) -> dict[str, str | None]:
    free = [parameter for parameter in parameters.positional if parameter.name not in inputs]
    targets: dict[str, str | None] = {}
    for name, spec in inputs.items():
        # A flag such as `use_cache` is often taken by `**kwargs`, behind many optional tensors.
        next_is_required = bool(free) and free[0].default is Parameter.empty
        is_flag = spec.is_constant and not next_is_required
        if name in parameters.names or (is_flag and parameters.takes_kwargs):
            targets[name] = name
        elif free and not is_flag:
            targets[name] = free.pop(0).name
        elif parameters.takes_args:
            targets[name] = None
        else:
            targets[name] = name
    return targets


def _positional_inputs(targets: Mapping[str, str | None], parameters: _Parameters) -> list[str]:
    """The inputs to pass by position. There are none if each input is named after its parameter.

    Hooks and wrappers see positional arguments only, so a recipe that goes by the call's order gives those.
    """
    if targets.keys() <= parameters.names and not parameters.has_positional_only:
        return []
    by_target = {target: name for name, target in targets.items()}
    leading = []
    for parameter in parameters.positional:
        if parameter.name not in by_target:
            break
        leading.append(by_target[parameter.name])
    return leading + [name for name, target in targets.items() if target is None]


def _nest(spec: Input, tensors: Iterator[torch.Tensor]) -> Any:
    """The value of one input, which takes as many of `tensors` as it holds."""
    if spec.is_constant:
        return copy.deepcopy(spec.value)
    if spec.shape is not None:
        return next(tensors)
    items = {key: _nest(child, tensors) for key, child in spec.children.items()}
    if spec.dict_ is not None:
        return items
    if spec.tuple_ is not None:
        return tuple(items.values())
    return list(items.values())


def _describe_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_describe_value, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_value, value))})"
    return repr(value)
