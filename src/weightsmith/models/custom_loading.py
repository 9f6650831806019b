"""Loading through a model's own `load_state_dict`, which may rename, skip or say nothing."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Among a tensor's origins, this stands for the values that the constructor gave.
_CONSTRUCTOR = None
_LEAVING_TORCH = frozenset({"numpy", "__array__", "item", "tolist", "__int__", "__float__", "__bool__"})


def has_own_loader(module: torch.nn.Module) -> bool:
    return getattr(module.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict


def load_watched(module: torch.nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The model's names that got no value, and the names of `state` whose values went nowhere."""
    before = module.state_dict(keep_vars=True)
    flow = _Flow(state, before)
    try:
        with flow:
            result = _call_loader(module, state)
    except RuntimeError as error:
        if "key(s) in state_dict" not in str(error):
            raise
        # It insists on strict loading. The recipe's `load` decides what may be absent.
        with _forgiving(module), flow:
            _call_loader(module, state)
        result = None

    own = module.state_dict(keep_vars=True)
    origins = {name: flow.origins(value) for name, value in own.items() if isinstance(value, torch.Tensor)}
    used = flow.used.union(*origins.values())
    unloaded = [
        name
        for name, found in origins.items()
        if found <= {_CONSTRUCTOR} and name not in flow.used and _counts(name) and not _is_empty(own[name])
    ]
    unused = [name for name, value in state.items() if _has_values(value) and name not in used]
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(x, list) for x in result)):
        unloaded += [name for name in own if name not in origins and name not in state]
        return unloaded, [name for name in unused if _counts(name)]
    # A loader that reports its missing keys may drop entries, but may not leave a trainable parameter random.
    missing, unexpected = result
    missing = [name for name in own if name in missing and name not in origins] + [
        name for name in unloaded if own[name].requires_grad or _is_among(name, missing)
    ]
    return missing, unexpected if all(name in state for name in unexpected) else unused


def _call_loader(module: torch.nn.Module, state: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
    # A copy, because loaders rename in place.
    given = type(state)(state)  # type: ignore[call-arg]
    vars(given).update(vars(state))
    return module.load_state_dict(given, strict=False) if takes_strict else module.load_state_dict(given)


@contextlib.contextmanager
def _forgiving(module: torch.nn.Module) -> Iterator[None]:
    def forget(_: torch.nn.Module, keys: Any) -> None:
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    with contextlib.ExitStack() as hooks:
        for each in module.modules():
            if not isinstance(each, torch.jit.ScriptModule):
                hooks.enter_context(each.register_load_state_dict_post_hook(forget))  # type: ignore[no-untyped-call]
        yield


def _counts(name: str) -> bool:
    """Batch norms do without this counter, or throw it away, and their outputs don't depend on it."""
    return not name.endswith("num_batches_tracked")


def _is_among(name: str, reported: list[str]) -> bool:
    """A loader that hands over to a submodule reports that one's names."""
    return any(f".{name}".endswith(f".{each}") for each in reported)


def _is_empty(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and not _has_values(tensor)


def _has_values(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and value.numel() > 0
    )


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if _has_values(value) else []


class _Flow(TorchFunctionMode):
    """Follows values from the checkpoint's tensors, through any operations, into the model's."""

    def __init__(self, given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        super().__init__()
        # Names whose values were turned into numbers or arrays, where they can't be followed.
        self.used: set[str | None] = set()
        # By storage, which views and `.data` share. Holding the storage keeps its id from being reused.
        self._origins: dict[int, tuple[torch.UntypedStorage, set[str | None]]] = {}
        for tensor in _tensors_in(list(own.values())):
            self.origins(tensor).add(_CONSTRUCTOR)
        for name, value in given.items():
            self.origins(value).add(name)

    def origins(self, tensor: Any) -> set[str | None]:
        if not _has_values(tensor):
            return set()
        storage = tensor.untyped_storage()
        return self._origins.setdefault(id(storage), (storage, set()))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name, operands = getattr(func, "__name__", ""), _tensors_in([args, list((kwargs or {}).values())])
        if name in _LEAVING_TORCH:
            self.used.update(*map(self.origins, operands))
        elif name in ("copy_", "__setitem__") and len(operands) > 1:
            target, incoming = self.origins(args[0]), set(self.origins(operands[-1]))
            # Values that the loader makes up, such as a default for an older checkpoint, count as loaded.
            target |= incoming or {""}
        else:
            incoming = set().union(*map(self.origins, operands))
            for tensor in _tensors_in(result):
                self.origins(tensor).update(incoming)
        return result
