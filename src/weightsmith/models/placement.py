"""Where a job's models are: on the CPU or a GPU, and held in memory or streamed from disk."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.memory import LIBRARY_BYTES, share_one_heap, trim_heap
from weightsmith.models.streaming.loaders import streaming
from weightsmith.models.streaming.tensor import in_memory, number_weights
from weightsmith.models.torch_internals import map_leaves
from weightsmith.models.value_flow import CallWatcher, TorchCall

# The most that the calls of one pass through a streamed model may add to the process's memory.
_MOST_FOR_A_PASS = 700_000_000
# A model is held on a GPU if its float32 weights leave this share of the free memory for activations.
_GPU_SHARE_FOR_ACTIVATIONS = 0.3
# A streamed model is made under another seed than the recipe's, which its own code might set too.
_SEED_MASK = 0x5EED_5EED


@dataclass(frozen=True)
class Placement:
    """The machine, as one job may use it. None of this changes an artifact's bytes."""

    device: str = "cpu"
    is_streamed: bool = False
    # The job's share of the memory, in bytes.
    memory: int = 1 << 62
    # Its share of the cores, for the checks.
    threads: int = 1
    # Whether the model is exported or compared with an export. Tracing needs it on the CPU.
    is_traced: bool = False

    def on_this_machine(self, parameters: int) -> "Placement":
        """Get the device ready. A model that it can't hold is streamed through it."""
        if self.device == "cpu":
            return self
        _require_gpu(self.device)
        # TensorFloat-32 keeps 10 bits, which would hide all that a cast to float16 does.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        gpu = torch.get_device_module(self.device)
        gpu.set_device(torch.device(self.device).index or 0)
        is_too_large = 4 * parameters > gpu.mem_get_info()[0] * (1 - _GPU_SHARE_FOR_ACTIVATIONS)
        return replace(self, is_streamed=self.is_streamed or is_too_large)

    def of_reference(self) -> "Placement":
        """Where the source model is."""
        if self.is_traced:
            return replace(self, device="cpu", is_streamed=False)
        return self

    def seed_for(self, seed: int) -> int:
        """The seed to make a model under, for the recipe's."""
        return seed ^ _SEED_MASK if self.is_streamed else seed

    def loading(self, seed: int) -> AbstractContextManager[None]:
        """Around whatever makes a model or changes its weights. `seed` is from `seed_for`."""
        if not self.is_streamed:
            return nullcontext()
        # Each call of a pass has a thread.
        share_one_heap()
        return streaming(seed)

    def place(self, module: torch.nn.Module) -> None:
        """Put a loaded model where it runs."""
        module.to(self.device)
        if self.is_streamed:
            number_weights(module)

    def to_device(self, value: Any) -> Any:
        """A model's inputs, where it runs."""
        if self.device == "cpu":
            return value
        return map_leaves(torch.Tensor, lambda tensor: tensor.to(self.device), value)

    def for_any_inputs(self) -> AbstractContextManager[Any]:
        """Around a kind's code, which makes tensors on the CPU and calls the model with them."""
        return nullcontext() if self.device == "cpu" else _MovingInputs(self)

    def wait(self) -> None:
        """Return once the device has done all that it was given."""
        if self.device != "cpu":
            torch.get_device_module(self.device).synchronize()

    def memory_gauge(self) -> "MemoryGauge":
        """For a pass that starts now."""
        room = min(max(self.memory - LIBRARY_BYTES, 0) // 3, _MOST_FOR_A_PASS)
        return MemoryGauge(self.device, room)


class MemoryGauge:
    """Tells whether memory in use has grown by more than `room` bytes."""

    def __init__(self, device: str, room: int) -> None:
        self._device = device
        self._process = psutil.Process()
        trim_heap()
        self._limit = self._in_use() + room

    def is_exceeded(self) -> bool:
        if self._in_use() <= self._limit:
            return False
        trim_heap()
        return self._in_use() > self._limit

    def _in_use(self) -> int:
        if self._device != "cpu":
            return int(torch.get_device_module(self._device).memory_allocated())
        return int(self._process.memory_info().rss)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A model's result as an ordinary tensor on the CPU."""
    return in_memory(tensor).cpu()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Have torch compute on this many threads for a block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _MovingInputs(CallWatcher):
    """Where a call has tensors on the device and on the CPU, it gets them all on the device."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement

    def handle(self, call: TorchCall) -> Any:
        is_mixed = len({tensor.is_cpu for tensor in call.tensors()}) > 1
        if not is_mixed or call.name in ("to", "type_as", "copy_", "__setitem__"):
            return call.run()
        args, kwargs = self._placement.to_device((call.args, call.kwargs))
        return call.function(*args, **kwargs)


def _require_gpu(device: str) -> None:
    gpu = torch.get_device_module(device)
    count = gpu.device_count() if gpu.is_available() else 0
    if (torch.device(device).index or 0) < count:
        return
    if count:
        cause = f"torch finds only {', '.join(f'cuda:{index}' for index in range(count))}"
    elif torch.version.cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA"
    else:
        cause = "torch finds no GPU"
    raise WeightsmithError(
        f"project.device is {device}, and {cause}. To use the CPU, set project.device=cpu."
    )
