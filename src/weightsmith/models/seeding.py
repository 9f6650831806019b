"""Random numbers that are the same in every build."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch

# The bottom or the top of the range that a random number is drawn from.
Extreme = Literal["low", "high"]
EXTREMES: tuple[Extreme, ...] = ("low", "high")
# The words of a Mersenne Twister's state that come out as 2**-16 and as 1 - 2**-16 of its range.
_EXTREME_WORDS = {"low": 0x8011_0220, "high": 0x6C30_AF6A}
# How many words are replaced. The rest stay, so that a sampler which rejects extreme numbers still finishes.
_EXTREME_COUNT = 500


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and then restore them: a metric may draw its data from them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    seed_everything(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def generator_states() -> tuple[object, ...]:
    """Something that changes whenever one of the global generators is drawn from."""
    _, words, position, *_ = np.random.get_state()
    of_torch = [torch.get_rng_state()]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        of_torch.append(torch.cuda.get_rng_state())
    in_bytes = (state.numpy().tobytes() for state in of_torch)
    return random.getstate(), np.asarray(words).tobytes(), position, *in_bytes


def force_extreme_draws(extreme: Extreme) -> None:
    """Make Python's and NumPy's next numbers lie at one end of their range, where a seed seldom puts them."""
    version, state, _ = random.getstate()
    words = [_EXTREME_WORDS[extreme]] * _EXTREME_COUNT + list(state[_EXTREME_COUNT:-1])
    random.setstate((version, (*words, 0), None))
    if isinstance(np.random.get_bit_generator(), np.random.MT19937):  # type: ignore[attr-defined]
        np.random.set_state(("MT19937", np.array(words, np.uint32), 0, 0, 0.0))
