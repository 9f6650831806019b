"""Notices which generators of random numbers a call of the model draws from."""

import ctypes
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from weightsmith.models.running_module import running_module

# 624 words, and the position among them.
_MT19937_BYTES = 625 * 4


@dataclass
class Drawn:
    with_torch: bool = False
    # Each other source of random numbers, with the first place that drew from it.
    others: dict[str, str] = field(default_factory=dict)


@contextmanager
def watching_generators(model: torch.nn.Module) -> Iterator[Drawn]:
    """What it gives is complete when the block has ended."""
    kinds = np.random.Generator | np.random.RandomState | random.Random
    held = [v for module in model.modules() for v in vars(module).values() if isinstance(v, kinds)]
    drawn = Drawn()
    last: dict[str, object] = {}

    def look(place: str) -> None:
        now = {
            "Python's `random`": random.getstate(),
            "NumPy's `numpy.random`": (_numpy_state(), made.call_count),
            "a NumPy or Python generator": [pickle.dumps(each) for each in held],
        }
        for source in (source for source in now if last.get(source, now[source]) != now[source]):
            drawn.others.setdefault(source, place)
        last.update(now)

    with mock.patch.object(np.random, "default_rng", wraps=np.random.default_rng) as made:
        before = torch.get_rng_state()
        look("")
        with running_module(model, look), _Generators() as generators:
            yield drawn
        drawn.with_torch = generators.seen or not torch.equal(before, torch.get_rng_state())


def _numpy_state() -> bytes:
    """It is asked for twice for each module, and `get_state` takes sixty times as long as a look at it."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(generator)


class _Generators(TorchFunctionMode):
    """Notices draws from a generator of the model's own, which leave torch's default one as it was."""

    seen = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= (kwargs or {}).get("generator") is not None
        return function(*args, **(kwargs or {}))
