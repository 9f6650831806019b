"""Using a weight that is on disk: for one call of the model, or for many that pass through it together.

Each of those calls has a thread, and only one thread runs at a time. A call stops where it needs a weight.
Once all have stopped, the weight is read, and one matrix product serves them all. The calls themselves are
the same as they would be alone, so nothing need be known about the model's batches. That holds only for calls
that share no state, which the kind must vouch for and models/independence.py tries.
"""

import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch

from weightsmith.models.streaming.expressions import Expression
from weightsmith.models.torch_internals import without_modes
from weightsmith.progress import Advance

T = TypeVar("T")
# Where a weight is in the model: its module's index, and then any index into it, such as an expert's.
Place = tuple[int, ...]
# Given a weight and each call's operand, each call's result.
Operation = Callable[[Expression, list[Any]], list[torch.Tensor]]

# The elements of a weight that are in memory at a time. For few tokens, so few that they stay in the cache.
_BLOCK = 1 << 21
_SMALL_BLOCK = 1 << 19
_MANY_TOKENS = 128
_HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
_ONEDNN_TOKENS = 8
# The most that the results for several calls take together. A language model's logits are large.
_MOST_RESULT_BYTES = 256 << 20


def whole(weight: Expression, operands: list[None]) -> list[torch.Tensor]:
    """The weight itself, for any kernel to use."""
    return [weight.value()] * len(operands)


def linear(weight: Expression, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each input times the transposed weight."""
    outputs, width = weight.meta.shape
    flat = [each.reshape(-1, width) for each in inputs]
    tokens = torch.cat(flat)
    if weight.is_sliceable:
        result = _product_in_blocks(tokens, weight)
    else:
        result = torch.nn.functional.linear(tokens, weight.value())
    pieces = torch.split(result, [len(each) for each in flat])
    return [piece.view(*each.shape[:-1], outputs) for piece, each in zip(pieces, inputs, strict=True)]


def _product_in_blocks(tokens: torch.Tensor, weight: Expression) -> torch.Tensor:
    """Each core reads, casts and multiplies blocks of its own, which stay in its cache meanwhile."""
    outputs, width = weight.meta.shape
    result = tokens.new_empty(len(tokens), outputs)
    step = max((_SMALL_BLOCK if len(tokens) < _MANY_TOKENS else _BLOCK) // width, 1)
    # On CPUs that aren't Intel's, oneDNN is twice as fast as the MKL that torch would choose.
    if tokens.is_cpu and tokens.dtype == torch.float32 and _HAS_ONEDNN and len(tokens) >= _ONEDNN_TOKENS:
        tokens = tokens.to_mkldnn()
    starts = iter(range(0, outputs, step))
    in_order = threading.Lock() if weight.is_sequential else nullcontext()

    def multiply() -> None:
        with torch.inference_mode(result.is_inference()), torch.no_grad():
            while True:
                with in_order:
                    if (start := next(starts, None)) is None:
                        return
                    block = weight.rows(start, min(start + step, outputs))
                result[:, start : start + step] = torch.nn.functional.linear(tokens, block).to_dense()

    threads = torch.get_num_threads()
    if threads == 1 or outputs <= step or not result.is_cpu:
        multiply()
        return result
    futures = [_workers(threads).submit(multiply) for _ in range(threads)]
    wait(futures)
    for future in futures:
        future.result()
    return result


@cache
def _workers(count: int) -> ThreadPoolExecutor:
    """Threads in each of which torch computes on one core."""
    pool = ThreadPoolExecutor(count)
    all_started = threading.Barrier(count)

    def take_one_core() -> None:
        # A thread's first question sets its number to the one that any thread has set last.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    wait([pool.submit(take_one_core) for _ in range(count)])
    torch.set_num_threads(count)
    return pool


def embedding(weight: Expression, indices: list[torch.Tensor]) -> list[torch.Tensor]:
    """The weight's rows at each tensor of indices, which must all be in range."""
    wanted = torch.cat([each.reshape(-1) for each in indices]).to(weight.device)
    result = torch.empty(len(wanted), weight.meta.shape[1], dtype=weight.meta.dtype, device=weight.device)
    if weight.is_sliceable:
        for row in sorted(set(wanted.cpu().tolist())):
            result[wanted == row] = weight.rows(row, row + 1)
    else:
        result = weight.value()[wanted]
    pieces = torch.split(result, [each.numel() for each in indices])
    return [piece.view(*each.shape, result.shape[1]) for piece, each in zip(pieces, indices, strict=True)]


@dataclass(frozen=True)
class Use:
    """What one call wants of a weight."""

    operation: Operation
    weight: Expression
    place: Place
    operand: torch.Tensor | None = None
    result_bytes: int = 0

    @property
    def key(self) -> Hashable:
        """Equal for the uses that can be served together."""
        return self.operation, self.weight.key


class _Cancelled(BaseException):
    """Ends a call that has stopped at a weight."""


class CallThread(threading.Thread, Generic[T]):
    """A call in a thread that runs only while another is waiting in `resume`."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._function = function
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._answer: torch.Tensor | None = None
        # What it is waiting for. None before it starts, and once it has ended.
        self.use: Use | None = None
        # Holds its result if it has succeeded.
        self.results: list[T] = []

    def run(self) -> None:
        try:
            self.results.append(self._function())
        except BaseException:
            # The call is made again alone, which raises the error where it belongs.
            pass
        finally:
            self.use = None
            self._has_stopped.release()

    def begin(self) -> None:
        self.start()
        self._has_stopped.acquire()

    def resume(self, answer: torch.Tensor | None) -> None:
        """Let it go on until it stops again. Without an answer it is cancelled."""
        self._answer = answer
        self._may_run.release()
        self._has_stopped.acquire()

    def cancel(self) -> None:
        while self.use is not None:
            self.resume(None)

    def wait_for(self, use: Use) -> torch.Tensor:
        self.use = use
        self._has_stopped.release()
        self._may_run.acquire()
        answer, self._answer = self._answer, None
        if answer is None:
            raise _Cancelled
        return answer


def is_in_a_pass() -> bool:
    """Whether this thread's call is one of several that run together."""
    return isinstance(threading.current_thread(), CallThread)


def serve(use: Use) -> torch.Tensor:
    """The result of one use of a weight. In a pass, that waits for the other calls."""
    thread = threading.current_thread()
    if isinstance(thread, CallThread):
        return thread.wait_for(use)
    return _results([use])[0]


def in_one_pass(
    functions: Sequence[Callable[[], T]],
    is_crowded: Callable[[], bool],
    interferes: Callable[[], bool],
    advance: Advance,
) -> Generator[tuple[int, T]]:
    """Run the functions together, and yield the index and the result of each one that succeeds.

    While memory `is_crowded`, the calls finish one at a time. If one `interferes` with the others, through
    state that they share, the pass ends early. `advance` gets the size of each weight that a call uses.
    """
    calls = [CallThread(function) for function in functions]
    unstarted = calls[::-1]
    running: list[CallThread[T]] = []
    place: Place = ()
    try:
        while unstarted or running:
            if not running:
                place = ()
                while unstarted and not (running and is_crowded()):
                    running.append(unstarted.pop())
                    running[-1].begin()
            else:
                place = _serve_next(running, place, is_crowded, advance)
            if interferes():
                return
            for call in [call for call in running if call.use is None]:
                running.remove(call)
                if call.results:
                    yield calls.index(call), call.results.pop()
    finally:
        for call in running:
            call.cancel()


def _serve_next(
    running: list[CallThread[T]], last: Place, is_crowded: Callable[[], bool], advance: Advance
) -> Place:
    """Serve the next weight after the `last` one, in the model's order, and return its place.

    So calls that have gone different ways, as through different experts, meet again afterwards.
    """
    waiting = {call: call.use for call in running if call.use is not None}
    if is_crowded():
        waiting = {running[0]: waiting[running[0]]}
    next_use = min(waiting.values(), key=lambda use: (use.place < last, use.place))
    served = {}
    result_bytes = 0
    for call, use in waiting.items():
        if use.key == next_use.key and result_bytes < _MOST_RESULT_BYTES:
            served[call] = use
            result_bytes += use.result_bytes
    results = _results(list(served.values()))[::-1]
    for call in served:
        call.resume(results.pop())
        if next_use.operation is not embedding:
            advance(next_use.weight.meta.numel())
        if next_use.operation is whole and is_crowded():
            # Each of these calls makes its own result, and how large that is shows only now.
            break
    return next_use.place


def _results(uses: list[Use]) -> list[torch.Tensor]:
    with without_modes(), torch.no_grad():
        return uses[0].operation(uses[0].weight, [use.operand for use in uses])
