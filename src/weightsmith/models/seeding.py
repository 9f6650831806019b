"""Random numbers that are the same in every build."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch

End = Literal["low", "high"]
ENDS: tuple[End, ...] = ("low", "high")
# The words of a Mersenne Twister's state that come out as 2**-16 and as 1 - 2**-16 of its range.
_EXTREME_WORDS = {"low": 0x8011_0220, "high": 0x6C30_AF6A}
# The rest stay as they are, so that a sampler which rejects extreme numbers comes to an end.
_EXTREME_COUNT = 500


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def draw_next_at(end: End) -> None:
    """Python's and NumPy's next numbers lie at this end of their range, where a seed seldom puts them."""
    version, state, _ = random.getstate()
    words = [_EXTREME_WORDS[end]] * _EXTREME_COUNT + list(state[_EXTREME_COUNT:-1])
    random.setstate((version, (*words, 0), None))
    if isinstance(np.random.get_bit_generator(), np.random.MT19937):  # type: ignore[attr-defined]
        np.random.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed one call, and then let the caller's streams go on: a metric may draw its data from them."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_everything(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
