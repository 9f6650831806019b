"""Records the random numbers that one call draws with torch, and which of them reach its outputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.running_module import running_module
from weightsmith.models.seeding import End, seeded

# So many draws of one number come within about a thousandth of each end of its range.
_DRAWS_FOR_AN_END = 2000


@dataclass
class Draw:
    # torch's name for it, such as `randn_like`, without the underscore of an in-place form.
    operator: str
    place: str
    arguments: dict[str, Any]
    result: torch.Tensor
    # Whether it gets to an output or a size through tensors, so that a graph holds it too.
    is_live: bool = False
    # Whether it decides a Python float or a branch, which a trace freezes.
    leaves_tensors: bool = False


def record_draws(
    model: ModelRunner, inputs: Tensors, redrawn: Collection[int] = (), salt: int | End = 0
) -> tuple[list[Draw], Tensors]:
    """The draws in order, and the outputs. Those at `redrawn` get other numbers, which `salt` chooses.

    At an end, the single numbers among them are as low or as high as they come.
    """
    given = [inputs[name].clone() for name in model.tensors]
    with model.isolated(), running_module(model.module) as place, _Recorder(place, redrawn, salt) as recorder:
        outputs = name_outputs(model.call(*given), model.spec.outputs)
        for index in recorder.origins(list(outputs.values())):
            recorder.draws[index].is_live = True
        return recorder.draws, {name: tensor.clone() for name, tensor in outputs.items()}


class _Recorder(TorchDispatchMode):
    def __init__(self, place: Callable[[], str], redrawn: Collection[int], salt: int | End) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws: list[Draw] = []
        self._place, self._redrawn, self._salt = place, redrawn, salt
        # By storage, so that views and writes through them are followed.
        self._origins: dict[StorageWeakRef, frozenset[int]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first call imports torch's compiler, which takes seconds.
        return False

    def __enter__(self) -> "_Recorder":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def origins(self, values: Any) -> frozenset[int]:
        return frozenset().union(*(self._origins.get(key, ()) for key in _storages(values)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        is_shaped_only = name.startswith("new_") or name.endswith("_like")
        origins = frozenset() if is_shaped_only else self.origins([args, kwargs])
        arguments = _named_arguments(func, args, kwargs) if _may_draw(func) else None
        result = func(*args, **kwargs)
        if arguments is not None and _draws(arguments):
            if len(self.draws) in self._redrawn:
                result = self._redraw(lambda: func(*args, **kwargs), result)
            origins |= {len(self.draws)}
            drawn = result[-1] if isinstance(result, tuple) else result
            self.draws.append(Draw(name.strip("_"), self._place(), arguments, drawn.clone()))
        if isinstance(result, bool | float):
            for index in origins:
                self.draws[index].leaves_tensors = True
        elif isinstance(result, int):
            # A trace follows a tensor that is used as a size, as the length of VITS's sound is.
            for index in origins:
                self.draws[index].is_live = True
        for key in _storages(result) if origins else ():
            self._origins[key] = self._origins.get(key, frozenset()) | origins
        return result

    def _redraw(self, draw: Callable[[], Any], first: Any) -> Any:
        if isinstance(self._salt, int):
            with seeded(1000 * self._salt + len(self.draws) + 1):
                return draw()
        if not isinstance(first, torch.Tensor) or first.numel() != 1 or first.is_complex():
            return first
        with seeded(len(self.draws)):
            numbers = [draw().item() for _ in range(_DRAWS_FOR_AN_END)]
        return first.fill_(min(numbers) if self._salt == "low" else max(numbers))


def _may_draw(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _draws(arguments: dict[str, Any]) -> bool:
    """Attention, recurrent layers and RReLU are tagged as random also where their dropout is off."""
    return all(arguments.get(name, True) for name in ("dropout_p", "dropout", "train", "training"))


def _named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    schema = func._schema.arguments
    named = {each.name: each.default_value for each in schema if each.has_default_value()}
    named |= {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
    return {name: each.clone() if isinstance(each, torch.Tensor) else each for name, each in named.items()}


def _storages(values: Any) -> list[StorageWeakRef]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    return list(map(StorageWeakRef, storages))
