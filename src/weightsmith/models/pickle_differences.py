"""Making a constructed model like the pickled one that its weights come from, and listing what that takes.

The pickle gives only data, and the names of layers in torch.nn. Where it names other code, the model gets a
stand-in that fails when it is used, so that a call shows whether the difference can matter.
"""

import copy
import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from weightsmith.checkpoints.plain import is_omegaconf, to_plain
from weightsmith.checkpoints.tree import Global, Inert, is_module, tensors_in
from weightsmith.errors import WeightsmithError
from weightsmith.models.pickled_model import Stored, unsaved_attributes
from weightsmith.models.saved_state import same_values
from weightsmith.models.torch_internals import uncompiled, weight_hooks
from weightsmith.models.torch_interop import to_torch
from weightsmith.tensors.tensor import Tensor
from weightsmith.text import escape_controls

# What every module has, such as `training`.
_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
# How many containers and objects deep an attribute is compared.
_DEPTH = 5
_SCALARS = (str, bytes, int, float, type(None))
_ABSENT = object()


@dataclass(frozen=True)
class Difference:
    """An attribute or a submodule that the constructor makes otherwise than the pickle has it."""

    # Its dotted path in the model, and its place as `_checkpoint_` takes it.
    name: str
    place: str
    made: str
    saved: str
    # Whether `_checkpoint_` gives it.
    is_value: bool = False
    # Whether the constructor leaves it unset, as it does a cache.
    is_addition: bool = False

    def __str__(self) -> str:
        if self.made == self.saved:
            return escape_controls(f"{self.name} has other values")
        return escape_controls(f"{self.name} is {self.made} ({self.saved} in the checkpoint)")


class _Unknown(nn.Module):
    """Stands in for code that only the pickle names."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WeightsmithError(f"the checkpoint's {self.name} is never run")


class Restorer:
    """Gives a model the pickled module's classes and attributes, except the `ignored` ones."""

    def __init__(self, pickled: Stored, ignored: Collection[str] = ()) -> None:
        self._pickled = pickled
        self._ignored = ignored
        self._seen: set[tuple[int, int]] = set()
        # The ids of the pickle's tensors that are in its state dict.
        self._weights = {id(tensor) for each in _modules_in(pickled) for tensor in _weights_of(each.value)}
        self.differences: list[Difference] = []

    def restore(self, model: nn.Module) -> None:
        """Change the model in place. One of another class was chosen on purpose, and stays as it is."""
        self.differences, self._seen = [], set()
        pairs = [("", model, self._pickled)]
        if not _is_a(model, self._pickled.value):
            # Either may be a wrapper around the other.
            pairs = [(name, module, self._pickled) for name, module in model.named_modules()]
            pairs += [("", model, inner) for inner in _modules_in(self._pickled)]
            pairs = [
                each for each in pairs if _is_a(each[1], each[2].value) and not _is_torchs(each[2].value)
            ]
        if len(pairs) == 1:
            self._restore_module(*pairs[0])

    def _restore_module(self, path: str, module: nn.Module, saved: Stored) -> None:
        if (id(module), id(saved.value)) in self._seen or isinstance(module, torch.jit.ScriptModule):
            return
        self._seen.add((id(module), id(saved.value)))
        self._restore_attributes(path, module, saved, is_new=False)
        # The name is part of the pickle's format.
        own, others = vars(module)["_modules"], saved.value.attributes["_modules"]
        for name in dict.fromkeys([*own, *map(str, others)]):
            inner = Stored(_below(saved.place, "/", name), others.get(name))
            child = self._restored_child(_below(path, ".", name), own.get(name), inner)
            if child is not own.get(name):
                own[name] = None if name in others and others[name] is None else child
        if isinstance(module, nn.Sequential) and own.keys() == others.keys():
            own.update({name: own.pop(name) for name in others})

    def _restored_child(self, path: str, child: nn.Module | None, saved: Stored) -> nn.Module | None:
        """Layers with weights that only one side has are left to the rules for loading."""
        made = "absent" if child is None else f"a {type(child).__name__}"
        if not is_module(saved.value):
            if child is None or child.state_dict() or isinstance(child, nn.Identity):
                return child
            self.differences.append(Difference(path, saved.place, made, "absent"))
            return nn.Identity()
        if child is not None and _is_a(uncompiled(child), saved.value):
            self._restore_module(path, uncompiled(child), saved)
            return child
        has_weights = any(_weights_of(each.value) for each in _modules_in(saved))
        if has_weights and (child is None or not child.state_dict()):
            return child
        name = _short(saved.value.kind)
        self.differences.append(Difference(path, saved.place, made, f"a {name}", is_addition=child is None))
        layer = getattr(nn, name, None) if _is_torchs(saved.value) else None
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
            return _Unknown(name)
        replacement = object.__new__(layer)
        vars(replacement).update(vars(nn.Module() if child is None else child))
        self._restore_attributes(path, replacement, saved, is_new=True)
        count = len(self.differences)
        self._restore_module(path, replacement, saved)
        del self.differences[count:]
        return replacement

    def _restore_attributes(self, path: str, module: nn.Module, saved: Stored, is_new: bool) -> None:
        skipped = {*_OWN_ATTRIBUTES, *weight_hooks(module), *dict(module.named_parameters(recurse=False))}
        for name, node in unsaved_attributes(saved.value).items():
            full_name = _below(path, ".", name)
            if name in skipped or name.startswith("__") or full_name in self._ignored:
                continue
            if isinstance(getattr(type(module), name, None), property):
                continue
            own = getattr(module, name, _ABSENT)
            # Another version of torch had it.
            if own is _ABSENT and _is_torchs(saved.value) and not is_new:
                continue
            value = self._restored(own, node, _DEPTH)
            if value is own:
                continue
            is_buffer = name in vars(module)["_buffers"]
            (vars(module)["_buffers"] if is_buffer else vars(module))[name] = value
            if not is_new:
                place, is_value = _below(saved.place, "/", name), not isinstance(value, _Unknown)
                is_addition = own is _ABSENT or (own is None and not isinstance(value, _SCALARS))
                self.differences.append(
                    Difference(full_name, place, _shown(own), _shown(value), is_value, is_addition)
                )

    def _restored(self, own: Any, saved: Any, depth: int) -> Any:
        """The saved value, or `own` itself if that is the same or the two can't be compared."""
        if not depth or isinstance(own, torch.dtype | torch.device | nn.Parameter) or is_omegaconf(saved):
            return own
        if isinstance(saved, Tensor):
            return own if id(saved) in self._weights else _restored_array(own, to_torch(saved).clone())
        if isinstance(own, nn.Module) or is_module(saved):
            return self._restored_unregistered(own, saved)
        if isinstance(own, Enum):
            plain = _plain(saved, own.name)
            return next((each for each in type(own) if plain in (each.name, each.value)), own)
        if name := _function_name(saved):
            is_dtype = isinstance(vars(torch).get(name), torch.dtype)
            is_same = getattr(own, "__name__", name if callable(own) else None) == name
            return own if is_dtype or is_same else _Unknown(name)
        if isinstance(saved, _SCALARS):
            is_same = isinstance(own, (*_SCALARS, np.generic)) and (own == saved or repr(own) == repr(saved))
            return own if is_same else saved
        if isinstance(saved, list | tuple):
            return self._restored_list(own, saved, depth)
        if isinstance(saved, dict):
            return self._restored_dict(own, saved, depth)
        if isinstance(saved, Inert):
            return self._restored_object(own, saved, depth)
        return own

    def _restored_unregistered(self, own: Any, saved: Any) -> Any:
        """For a module outside the tree of submodules. Most are second names for one inside it."""
        if not is_module(saved):
            return saved if isinstance(saved, _SCALARS) else own
        if isinstance(own, nn.Module) and _is_a(own, saved):
            return own
        return _Unknown(_short(saved.kind))

    def _restored_list(self, own: Any, saved: list[Any] | tuple[Any, ...], depth: int) -> Any:
        if any(id(tensor) in self._weights for tensor in tensors_in(saved)):
            return own
        is_alike = isinstance(own, list | tuple) and len(own) == len(saved)
        before = list(own) if is_alike else [None] * len(saved)
        items = [self._restored(*pair, depth - 1) for pair in zip(before, saved, strict=True)]
        if is_alike and all(new is old for new, old in zip(items, before, strict=True)):
            return own
        return type(saved)(items)

    def _restored_dict(self, own: Any, saved: dict[Any, Any], depth: int) -> Any:
        """Keys that only `own` has are kept, as a newer version of the code adds them."""
        if not isinstance(own, dict | None) and own is not _ABSENT:
            return own
        before = own if isinstance(own, dict) else {}
        changed = {}
        for key, item in saved.items():
            old = before.get(key, _ABSENT)
            if (new := self._restored(old, item, depth - 1)) is not old:
                changed[key] = new
        if before is own and not changed:
            return own
        restored = copy.copy(before)
        restored.update(changed)
        return restored

    def _restored_object(self, own: Any, saved: Inert, depth: int) -> Any:
        if saved.kind.startswith(("numpy.", "torch.Size")):
            plain = _plain(saved, None)
            if isinstance(own, np.ndarray) and isinstance(plain, list):
                return own if plain == own.tolist() else np.array(plain)
            return own if plain is None else self._restored(own, plain, depth - 1)
        if saved.items is not None:
            return self._restored_dict(own, saved.items, depth)
        if saved.kind == "builtins.set" and isinstance(own, set | frozenset):
            items = saved.elements or []
            is_plain = all(isinstance(item, _SCALARS) for item in items)
            return type(own)(items) if is_plain and set(items) != own else own
        if isinstance(own, tuple) and type(own).__name__ == _short(saved.kind):
            items = self._restored_list(own, saved.arguments, depth)
            return own if items is own else tuple.__new__(type(own), items)
        if own is None and saved.kind != "torch.device":
            return _Unknown(_short(saved.kind))
        if type(own).__name__ != _short(saved.kind) or not hasattr(own, "__dict__"):
            return own
        attributes = self._restored_dict(vars(own), saved.attributes, depth)
        if attributes is vars(own):
            return own
        restored = copy.copy(own)
        vars(restored).update(attributes)
        return restored


def _restored_array(own: Any, saved: torch.Tensor) -> Any:
    """A model that was saved in 16 bits has its tables rounded, which is no difference."""
    if isinstance(own, np.ndarray) and saved.dtype != torch.bfloat16:
        return own if np.array_equal(own, saved.numpy()) else saved.numpy()
    if not isinstance(own, torch.Tensor):
        return saved.float() if saved.dtype in (torch.float16, torch.bfloat16) else saved
    if not (own.is_floating_point() and saved.is_floating_point()):
        return own if own.dtype == saved.dtype and same_values(own.to_dense(), saved) else saved
    if not own.is_meta and own.shape == saved.shape:
        # A table may have been worked out on another machine.
        rounding = max(1e-6, torch.finfo(saved.dtype).eps)
        if torch.allclose(own.to_dense().to(saved.dtype), saved, rtol=rounding, atol=0, equal_nan=True):
            return own
    return saved.to(own.dtype)


def _function_name(saved: Any) -> str | None:
    """The name of a pickled function, method or class."""
    if isinstance(saved, Global):
        return _short(saved.name)
    if isinstance(saved, Inert) and saved.kind == "builtins.getattr" and len(saved.arguments) == 2:
        return str(saved.arguments[1])
    return None


def _plain(saved: Any, otherwise: Any) -> Any:
    try:
        return to_plain(saved)
    except WeightsmithError:
        return otherwise


def _modules_in(root: Stored) -> Iterator[Stored]:
    seen = set()
    todo = [root]
    while todo:
        each = todo.pop()
        if is_module(each.value) and id(each.value) not in seen:
            seen.add(id(each.value))
            yield each
            inner = each.value.attributes["_modules"]
            todo += [Stored(_below(each.place, "/", str(name)), node) for name, node in inner.items()]


def _weights_of(module: Inert) -> list[Any]:
    """The module's own tensors in a state dict."""
    unsaved = unsaved_attributes(module)
    tensors = module.attributes["_parameters"] | module.attributes["_buffers"]
    return [tensor for name, tensor in tensors.items() if tensor is not None and name not in unsaved]


def _is_a(module: nn.Module, saved: Inert) -> bool:
    """By the class's name alone, since a script has another name when it is imported."""
    return any(base.__name__ == _short(saved.kind) for base in type(module).__mro__)


def _is_torchs(saved: Inert) -> bool:
    return saved.kind.startswith("torch.nn.")


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _below(prefix: str, separator: str, name: str) -> str:
    return f"{prefix}{separator}{name}" if prefix else name


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "not set"
    if isinstance(value, _Unknown):
        return value.name
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(value.__name__)
    is_flat = isinstance(value, list | tuple) and all(isinstance(item, _SCALARS) for item in value)
    if (is_flat or isinstance(value, _SCALARS)) and len(repr(value)) <= 40:
        return repr(value)
    return f"a {type(value).__name__}"
