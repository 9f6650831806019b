"""Loading through a model's own `load_state_dict`, which may rename or skip tensors and not report it.

So we follow the checkpoint's values through the loader, and see for ourselves where they end up.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weightsmith.models.value_flow import TO_PYTHON, CallWatcher, Labels, TorchCall, tensors_in

# A tensor's origins are names in the checkpoint, and these two. The first stands for the constructor.
_CONSTRUCTOR = None
# Values that the loader makes up, such as a default for an older checkpoint. They count as loaded.
_LOADER = ""

_Origins = frozenset[str | None]


def has_own_loader(module: torch.nn.Module) -> bool:
    """Whether the module overrides `load_state_dict`."""
    return getattr(module.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict


def load_watched(module: torch.nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Load `state`. Returns the model's names that got no value, and those in `state` that went unused."""
    flow = _LoadedValues(state, module.state_dict(keep_vars=True))
    report = _load_leniently(module, state, flow)

    loaded = module.state_dict(keep_vars=True)
    origins = {name: flow.origins(value) for name, value in loaded.items() if isinstance(value, torch.Tensor)}
    unloaded = []
    for name, sources in origins.items():
        is_untouched = sources <= {_CONSTRUCTOR} and name not in flow.left_torch
        if is_untouched and _matters(name) and not _is_empty(loaded[name]):
            unloaded.append(name)
    used = flow.left_torch.union(*origins.values())
    unused = [name for name, value in state.items() if _has_values(value) and name not in used]
    # Entries that aren't tensors, such as extra state, can't be followed.
    extras = [name for name in loaded if name not in origins]

    if not _is_report(report):
        unloaded += [name for name in extras if name not in state]
        return unloaded, [name for name in unused if _matters(name)]
    # A loader that reports its missing keys may drop entries, but may not leave a trainable parameter random.
    reported_missing, reported_unexpected = report
    missing = [name for name in extras if name in reported_missing]
    missing += [name for name in unloaded if loaded[name].requires_grad or _is_among(name, reported_missing)]
    if all(name in state for name in reported_unexpected):
        return missing, reported_unexpected
    # It has renamed them, so its own names would mean nothing to the user.
    return missing, unused


class _LoadedValues(CallWatcher):
    """Follows values from the checkpoint's tensors, through any operations, into the model's."""

    def __init__(self, checkpoint: Mapping[str, Any], constructed: Mapping[str, Any]) -> None:
        super().__init__()
        # The origins of values that were turned into numbers or arrays, where they can't be followed.
        self.left_torch: set[str | None] = set()
        self._origins = Labels(default=_Origins(), by_storage=True)
        for tensor in tensors_in(list(constructed.values())):
            self._add(tensor, frozenset({_CONSTRUCTOR}))
        for name, value in checkpoint.items():
            self._add(value, frozenset({name}))

    def origins(self, tensor: Any) -> _Origins:
        return self._origins[tensor] if _has_values(tensor) else frozenset()

    def handle(self, call: TorchCall) -> Any:
        result = call.run()
        operands = [tensor for tensor in call.tensors() if _has_values(tensor)]
        incoming = _Origins().union(*map(self.origins, operands))
        if call.name in TO_PYTHON:
            self.left_torch.update(incoming)
        elif call.name in ("copy_", "__setitem__") and len(operands) > 1:
            self._add(call.args[0], self.origins(operands[-1]) or frozenset({_LOADER}))
        else:
            for tensor in tensors_in(result):
                self._add(tensor, incoming)
        return result

    def _add(self, tensor: Any, origins: _Origins) -> None:
        if _has_values(tensor):
            self._origins[tensor] |= origins


def _load_leniently(module: torch.nn.Module, state: Mapping[str, Any], flow: _LoadedValues) -> Any:
    """Call the loader under `flow`, and return its result. The recipe's `load` decides what may be absent."""
    try:
        with flow:
            return _call_loader(module, state)
    except RuntimeError as error:
        # torch has no type for this error of a loader that insists on strict loading.
        if "key(s) in state_dict" not in str(error):
            raise
    with _ignoring_misfits(module), flow:
        _call_loader(module, state)
    return None


def _call_loader(module: torch.nn.Module, state: Mapping[str, Any]) -> Any:
    # A copy, because loaders rename in place.
    copy = type(state)(state)  # type: ignore[call-arg]
    vars(copy).update(vars(state))
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    if any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters):
        return module.load_state_dict(copy, strict=False)
    return module.load_state_dict(copy)


@contextlib.contextmanager
def _ignoring_misfits(module: torch.nn.Module) -> Iterator[None]:
    """Make strict loading pass, by emptying its lists of missing and unexpected keys."""

    def forget(_: torch.nn.Module, keys: Any) -> None:
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    with contextlib.ExitStack() as hooks:
        for each in module.modules():
            if not isinstance(each, torch.jit.ScriptModule):
                hooks.enter_context(each.register_load_state_dict_post_hook(forget))  # type: ignore[no-untyped-call]
        yield


def _is_report(result: Any) -> bool:
    """Whether a loader's result is torch's pair of missing and unexpected keys."""
    return isinstance(result, tuple) and len(result) == 2 and all(isinstance(keys, list) for keys in result)


def _matters(name: str) -> bool:
    """Batch norms do without their counter, or throw it away, and their outputs don't depend on it."""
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
