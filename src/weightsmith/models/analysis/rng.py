"""The random numbers that one call of a model draws.

`watching_generators` is cheap, and tells whether the model draws any and from which generators.
`record_draws` then follows each of torch's draws to the outputs.
"""

import ctypes
import pickle
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from weightsmith.models.analysis.module_calls import CallStack, following_modules
from weightsmith.models.inputs import Tensors
from weightsmith.models.outputs import name_outputs
from weightsmith.models.runner import ModelRunner
from weightsmith.models.seeding import Extreme, seeded
from weightsmith.models.torch_internals import DispatchMode, schema_of
from weightsmith.models.value_flow import (
    CallWatcher,
    Labels,
    TorchCall,
    takes_only_the_shape,
    tensors_in,
)

# So many draws of one number come within about a thousandth of each end of its range.
_DRAWS_FOR_AN_END = 2000
# The Mersenne Twister's state: 624 words, and the position among them.
_MT19937_BYTES = 625 * 4


@dataclass
class UsedGenerators:
    """The generators of random numbers that a call has drawn from."""

    has_torch: bool = False
    # Each of the others, with the first module that drew from it.
    others: dict[str, str] = field(default_factory=dict)


@dataclass
class Draw:
    """One call of a random operator of torch's."""

    # torch's name for it, such as `randn_like`, without the underscore of an in-place form.
    operator: str
    # The module that made the call.
    place: str
    arguments: dict[str, Any]
    result: torch.Tensor
    # Whether it gets to an output or a size through tensors, so that a graph holds it too.
    is_live: bool = False
    # Whether it decides a Python float or a branch, which a trace freezes.
    leaves_tensors: bool = False


@contextmanager
def watching_generators(model: torch.nn.Module) -> Iterator[UsedGenerators]:
    """Notice which generators the block draws from. What it gives is complete when the block has ended."""
    used = UsedGenerators()
    torch_state = torch.get_rng_state()
    with _OtherGenerators(model, used) as others:
        modules = following_modules(
            model,
            on_enter=lambda call: others.blame(call.caller),
            on_leave=lambda call, result: others.blame(call),
        )
        with modules as calls, _GeneratorArguments() as arguments:
            yield used
        others.blame(calls.innermost)
    used.has_torch = arguments.was_given or not torch.equal(torch_state, torch.get_rng_state())


def record_draws(
    model: ModelRunner, inputs: Tensors, redrawn: Collection[int] = (), salt: int | Extreme = 0
) -> tuple[list[Draw], Tensors]:
    """Call the model, and return its draws in order and its outputs.

    The draws at the positions `redrawn` get other numbers, which `salt` chooses. If it is an `Extreme`,
    those that draw a single number get one that is as low or as high as they come.
    """
    copies = [inputs[name].clone() for name in model.tensors]
    with model.isolated(), following_modules(model.module) as calls:
        recorder = _DrawRecorder(calls, redrawn, salt)
        with recorder:
            outputs = name_outputs(model.call(*copies), model.spec.outputs)
        for index in recorder.draws_behind(outputs):
            recorder.draws[index].is_live = True
        return recorder.draws, {name: tensor.clone() for name, tensor in outputs.items()}


class _OtherGenerators:
    """Compares the state of Python's and NumPy's generators with what it was at the last look."""

    def __init__(self, model: torch.nn.Module, used: UsedGenerators) -> None:
        kinds = np.random.Generator | np.random.RandomState | random.Random
        attributes = (value for module in model.modules() for value in vars(module).values())
        self._on_the_model = [value for value in attributes if isinstance(value, kinds)]
        self._used = used
        self._new_generators = 0
        self._default_rng = np.random.default_rng
        self._states = self._current_states()

    def __enter__(self) -> "_OtherGenerators":
        # A generator that is made and dropped within a call leaves no state to compare.
        def default_rng(*args: Any, **kwargs: Any) -> np.random.Generator:
            self._new_generators += 1
            return self._default_rng(*args, **kwargs)

        np.random.default_rng = default_rng
        return self

    def __exit__(self, *exception: object) -> None:
        np.random.default_rng = self._default_rng

    def blame(self, place: object) -> None:
        """Put down to `place` whatever has been drawn since the last look."""
        states = self._current_states()
        for generator, state in states.items():
            if state != self._states[generator]:
                self._used.others.setdefault(generator, str(place))
        self._states = states

    def _current_states(self) -> dict[str, object]:
        return {
            "Python's `random`": random.getstate(),
            "NumPy's `numpy.random`": (_numpy_state(), self._new_generators),
            "a NumPy or Python generator": [pickle.dumps(generator) for generator in self._on_the_model],
        }


def _numpy_state() -> bytes:
    """It is needed twice for each module, and `get_state` takes sixty times as long as reading its memory."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(generator)


class _GeneratorArguments(CallWatcher):
    """Notices draws from a torch generator of the model's own, which leave the default one as it was."""

    was_given = False

    def handle(self, call: TorchCall) -> Any:
        self.was_given |= call.kwargs.get("generator") is not None
        return call.run()


class _DrawRecorder(DispatchMode):
    """Watches torch's kernels, since only there does a tag tell the random ones."""

    def __init__(self, calls: CallStack, redrawn: Collection[int], salt: int | Extreme) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        self._calls = calls
        self._redrawn = redrawn
        self._salt = salt
        # The positions of the draws that each tensor was computed from.
        self._origins = Labels(default=frozenset[int](), by_storage=True)

    def draws_behind(self, values: Any) -> frozenset[int]:
        """The positions of the draws that any of these tensors was computed from."""
        return frozenset().union(*(self._origins[tensor] for tensor in _dense_tensors(values)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        origins = frozenset() if takes_only_the_shape(name) else self.draws_behind([args, kwargs])
        # Copied before the call, which may overwrite them.
        arguments = _arguments_of_a_draw(func, args, kwargs)
        result = func(*args, **kwargs)
        if arguments is not None:
            if len(self.draws) in self._redrawn:
                result = self._redraw(lambda: func(*args, **kwargs), result)
            origins |= {len(self.draws)}
            drawn = result[-1] if isinstance(result, tuple) else result
            self.draws.append(Draw(name.strip("_"), str(self._calls.innermost), arguments, drawn.clone()))
        if origins:
            self._pass_on(origins, result)
        return result

    def _pass_on(self, origins: frozenset[int], result: Any) -> None:
        if isinstance(result, bool | float):
            for index in origins:
                self.draws[index].leaves_tensors = True
        elif isinstance(result, int):
            # A trace follows a tensor that is used as a size, as the length of VITS's sound is.
            for index in origins:
                self.draws[index].is_live = True
        for tensor in _dense_tensors(result):
            self._origins[tensor] |= origins

    def _redraw(self, draw: Callable[[], Any], first: Any) -> Any:
        if isinstance(self._salt, int):
            with seeded(1000 * self._salt + len(self.draws) + 1):
                return draw()
        if not isinstance(first, torch.Tensor) or first.numel() != 1 or first.is_complex():
            return first
        with seeded(len(self.draws)):
            numbers = [draw().item() for _ in range(_DRAWS_FOR_AN_END)]
        extreme = min if self._salt == "low" else max
        return first.fill_(extreme(numbers))


def _arguments_of_a_draw(kernel: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Copies of the call's arguments by name, or None if it draws no random numbers."""
    if torch.Tag.nondeterministic_seeded not in kernel.tags:
        return None
    declared = schema_of(kernel).arguments
    named = {each.name: each.default_value for each in declared if each.has_default_value()}
    named |= {each.name: value for each, value in zip(declared, args, strict=False)}
    named |= kwargs
    # Attention, recurrent layers and RReLU are tagged as random also where their dropout is off.
    if not all(named.get(name, True) for name in ("dropout_p", "dropout", "train", "training")):
        return None
    return {
        name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in named.items()
    }


def _dense_tensors(values: Any) -> list[torch.Tensor]:
    """Only these have a storage."""
    return [tensor for tensor in tensors_in(values) if tensor.layout == torch.strided]
