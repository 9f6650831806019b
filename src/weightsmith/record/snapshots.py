"""What a module holds at one moment, and how two such moments differ."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from blake3 import blake3

from weightsmith.models.torch_internals import without_modes

T = TypeVar("T")

_SCALARS = (bool, int, float, str, type(None))
# What every module has: its tensors, its submodules and its hooks.
_BASE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_DEPTH = 3


class Fingerprint(NamedTuple):
    """Stands for a tensor's values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    digest: str
    # Whether all elements are the same, as a new bias's are. Such values say little about their source.
    is_constant: bool = False


@dataclass(frozen=True)
class Snapshot:
    """Each mapping is by dotted path."""

    modules: dict[str, torch.nn.Module]
    # The state dict.
    tensors: dict[str, Fingerprint]
    # The other attributes, each as data that compares equal for as long as it is unchanged.
    attributes: dict[str, Any]
    parameters: frozenset[str]
    # The layers that are in training mode, and compute something else there.
    training: tuple[str, ...] = ()

    @property
    def module(self) -> torch.nn.Module:
        return self.modules[""]

    @property
    def weights(self) -> dict[str, Fingerprint]:
        """The parameters. Unlike many buffers, they can't be the same in two models by design."""
        return {name: each for name, each in self.tensors.items() if name in self.parameters}

    def path_of(self, module: torch.nn.Module) -> str | None:
        return next((path for path, each in self.modules.items() if each is module), None)

    def part(self, path: str) -> "Snapshot":
        """The snapshot of the submodule at `path`."""
        if not path:
            return self

        def inner(whole: Mapping[str, T]) -> dict[str, T]:
            return {name[len(path) + 1 :]: value for name, value in whole.items() if is_under(name, [path])}

        parameters, training = (inner(dict.fromkeys(names)) for names in (self.parameters, self.training))
        return Snapshot(
            inner(self.modules),
            inner(self.tensors),
            inner(self.attributes),
            frozenset(parameters),
            tuple(training),
        )

    def with_part(self, path: str, part: "Snapshot") -> "Snapshot":
        """This snapshot, with a newer one of the submodule at `path`."""
        if not path:
            return part

        def merged(whole: Mapping[str, T], inner: Mapping[str, T]) -> dict[str, T]:
            kept = {name: value for name, value in whole.items() if not is_under(name, [path])}
            return kept | {joined(path, name): value for name, value in inner.items()}

        parameters = self.parameters | {joined(path, name) for name in part.parameters}
        return Snapshot(
            merged(self.modules, part.modules),
            merged(self.tensors, part.tensors),
            merged(self.attributes, part.attributes),
            parameters,
            part.training,
        )


class Changes(NamedTuple):
    """The paths at which two snapshots differ. Nothing inside a module that was replaced is listed."""

    modules: list[str]
    tensors: list[str]
    attributes: list[str]

    @property
    def paths(self) -> list[str]:
        return [*self.modules, *self.tensors, *self.attributes]


def snapshot(module: torch.nn.Module) -> Snapshot:
    with without_modes():
        modules = dict(module.named_modules(remove_duplicate=False))
        state = module.state_dict(keep_vars=True)
        tensors = {
            name: fingerprint(value) for name, value in state.items() if isinstance(value, torch.Tensor)
        }
        attributes = dict(item for path, each in modules.items() for item in _attributes(each, path, tensors))
    parameters = frozenset(name for name in tensors if isinstance(state[name], torch.nn.Parameter))
    training = tuple(path for path, each in modules.items() if _computes_as_in_training(each))
    return Snapshot(modules, tensors, attributes, parameters, training)


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    if torch.nn.parameter.is_lazy(tensor):
        return Fingerprint(tensor.dtype, (), "", True)
    if tensor.is_meta or not tensor.numel():
        return Fingerprint(tensor.dtype, tuple(tensor.shape), "", True)
    dense = tensor.detach()
    if dense.is_quantized:
        dense = dense.dequantize()
    flat = dense.to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
    rows = flat.view(torch.uint8).view(-1, flat.element_size())
    is_constant = bool((rows[-1] == rows[0]).all() and (rows == rows[0]).all())
    return Fingerprint(
        tensor.dtype, tuple(tensor.shape), blake3(rows.view(-1).numpy().data).hexdigest(), is_constant
    )


def changes(before: Snapshot, after: Snapshot, ignored: Collection[str] = ()) -> Changes:
    replaced: list[str] = []
    for path in sorted(before.modules.keys() | after.modules.keys()):
        if before.modules.get(path) is not after.modules.get(path) and not is_under(path, replaced):
            replaced.append(path)

    def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
        names = (
            name for name in {**old, **new} if name not in old or name not in new or old[name] != new[name]
        )
        return [name for name in names if name not in ignored and not is_under(name, replaced)]

    return Changes(
        replaced, differing(before.tensors, after.tensors), differing(before.attributes, after.attributes)
    )


def joined(path: str, name: str) -> str:
    return ".".join(filter(None, (path, name)))


def is_under(name: str, paths: Collection[str]) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)


def is_module(value: Any) -> TypeGuard[torch.nn.Module]:
    """As `isinstance`, without asking the value, which may be a proxy that does work when it is asked."""
    return issubclass(type(value), torch.nn.Module)


def _attributes(module: torch.nn.Module, path: str, saved: Collection[str]) -> Iterator[tuple[str, Any]]:
    yield joined(path, "__class__"), type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return
    for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
        if name in _BASE_ATTRIBUTES:
            if "forward" in name and isinstance(value, dict):
                yield joined(path, name), [*value]
        elif joined(path, name) not in saved and (not name.startswith("_") or isinstance(value, _SCALARS)):
            yield from _described(joined(path, name), value)


def _described(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An attribute, and the settings in it if it is an object such as a config."""
    yield path, _comparable(value, _DEPTH)
    if not callable(value) and not isinstance(value, torch.Tensor):
        for name, item in getattr(value, "__dict__", {}).items():
            if isinstance(item, _SCALARS) and not name.startswith("_"):
                yield f"{path}.{name}", _comparable(item, 1)


def _comparable(value: Any, depth: int) -> Any:
    if type(value) is float and math.isnan(value):
        # No NaN equals another.
        return Opaque(0)
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, torch.Tensor):
        return fingerprint(value)
    if depth and type(value) in (list, tuple):
        return type(value)(_comparable(item, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {key: _comparable(item, depth - 1) for key, item in value.items()}
    return Opaque(id(value))


class Opaque(NamedTuple):
    """Stands for an object whose content is not looked at."""

    identity: int


def _computes_as_in_training(module: torch.nn.Module) -> bool:
    if not getattr(module, "training", False):
        return False
    name = type(module).__name__
    if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
        return module.dropout > 0
    if type(module).__module__.startswith("torch.nn") and "Dropout" in name:
        return bool(module.p)
    return bool(getattr(module, "track_running_stats", False))
