"""Finding out whether calls of a model may share a pass.

They may not if the model keeps a value outside the call, as a hook does that writes to a dict. Such a value
can be anywhere, so it is found by its effect: calls that take turns compute something else than alone.
"""

from collections.abc import Callable, Iterable, Sequence

import torch

from weightsmith.models.inputs import Tensors
from weightsmith.models.streaming.passes import CallThread, serve
from weightsmith.models.torch_interop import from_torch
from weightsmith.tensors.digests import data_digest

ModelCall = Callable[[], Tensors]
# The digests of all that a call has given the weights, and then of its outputs. Empty if it has failed.
_Trace = tuple[str, ...]


def are_independent(functions: Sequence[ModelCall]) -> bool | None:
    """Whether two of the calls compute the same bits when they take turns as they do alone.

    The two are the first and the last that succeed and differ. Without such a pair, the answer is None.
    """
    remaining = list(functions)
    pair: dict[_Trace, ModelCall] = {}
    while remaining and len(pair) < 2:
        function = remaining.pop(-1 if pair else 0)
        if trace := _traces([function])[0]:
            pair[trace] = function
    if len(pair) < 2:
        return None
    return _traces(pair.values()) == list(pair)


def _traces(functions: Iterable[ModelCall]) -> list[_Trace]:
    """Run the calls in turns. Each gets its own products, since shared ones are rounded in another way."""
    digests: dict[CallThread[Tensors], list[str]] = {CallThread(each): [] for each in functions}
    try:
        for call in digests:
            call.begin()
        while waiting := {call: call.use for call in digests if call.use is not None}:
            for call, use in waiting.items():
                if use.operand is not None:
                    digests[call].append(_digest([use.operand]))
                call.resume(serve(use))
    finally:
        for call in digests:
            call.cancel()
    return [
        (*seen, _digest(call.results[0].values())) if call.results else () for call, seen in digests.items()
    ]


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    return data_digest([from_torch(tensor) for tensor in tensors])
