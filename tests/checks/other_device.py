"""A device beside the CPU, for a machine without a GPU. Like CUDA, it refuses a call with tensors on both.

Installing it changes torch for good, so this is run as a program: python -m tests.checks.other_device FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from msgspec.structs import replace
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = "privateuseone:0"
_library = torch.library.Library("aten", "IMPL", "PrivateUse1")


class Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is for a GPU."""

    free = 1 << 40

    def set_device(self, index):
        assert index == 0

    def mem_get_info(self):
        return self.free, self.free

    def memory_allocated(self):
        return 0

    def synchronize(self):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16]


class OnDevice(torch.Tensor):
    def __new__(cls, values):
        layout = (values.shape, values.stride(), values.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if not all(each in (cls, torch.Tensor) for each in types):
            return NotImplemented
        if function is torch.Tensor.tolist:
            return args[0].on_cpu.tolist()
        if getattr(function, "__name__", "") == "__set__" and isinstance(args[1], cls):
            args[0].on_cpu = args[1].on_cpu
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, kernel, types, args=(), kwargs=None):
        if any(each is not cls for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        may_mix = kernel in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
        if any(each.is_cpu and each.ndim for each in tensors) and not may_mix:
            raise RuntimeError(f"{kernel} expected all tensors to be on the same device")
        stays = kwargs.get("device") in (None, torch.device(DEVICE))
        on_cpu = kwargs | ({"device": "cpu"} if stays and "device" in kwargs else {})
        plain_args, on_cpu = tree_map_only(cls, lambda each: each.on_cpu, (args, on_cpu))
        result = kernel(*plain_args, **on_cpu)
        if kernel._schema.is_mutable:
            return kwargs.get("out", args[0])
        result = tree_map_only(torch.Tensor, cls, result) if stays else result
        return return_and_correct_aliasing(kernel, args, kwargs, result) if kernel.is_view else result


def install():
    backend = Backend()
    backend_registration._setup_privateuseone_for_python_backend(backend_module=backend)
    _library.impl(
        "empty.memory_format", lambda size, dtype=None, **_: OnDevice(torch.empty(size, dtype=dtype))
    )
    _library.impl(
        "empty_strided",
        lambda size, stride, dtype=None, **_: OnDevice(torch.empty_strided(size, stride, dtype=dtype)),
    )
    _library.impl(
        "arange.start_step", lambda *args, dtype=None, **_: OnDevice(torch.arange(*args, dtype=dtype))
    )
    _library.impl("arange", lambda end, dtype=None, **_: OnDevice(torch.arange(end, dtype=dtype)))
    _library.impl("_copy_from", lambda source, target, _=False: OnDevice(target.on_cpu.copy_(source)))
    return backend


class Recording(torch.nn.Sequential):
    """It notes the devices that it has run on. With `needs_device`, it has a kernel that only runs there."""

    devices = set()  # noqa: RUF012

    def __init__(self, needs_device):
        super().__init__(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
        self.needs_device = needs_device
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        # No buffer, so it stays behind when the model is moved.
        self.mean = torch.full((8,), 0.5).cuda()

    def forward(self, x):
        assert not (self.needs_device and x.is_cpu)
        Recording.devices.add(x.device.type)
        total = torch.zeros(8, device=self.device)
        total.add_(x[0] * 0 + torch.ones(8, device="cuda"))
        return super().forward(x.cuda() - self.mean) + total


def main(root):
    from tests.checks import models
    from tests.kinds import tiny
    from tests.staging import Staged
    from weightsmith.models.cpu_only import cpu_only
    from weightsmith.models.streaming import tensor

    backend, request = install(), Staged._request
    tensor.SMALLEST = 48
    with cpu_only():
        torch.save(Recording(False).state_dict(), root / "net.pt")
    tiny.save(root / "hf", "LlamaForCausalLM", tiny.tokenizer())
    keys = models.with_data(root, models.noise(6, 8)) | {"source": {"path": "net.pt"}}
    half = {"dtype": "float16", "check": {"samples": 4, "steps": 2}}
    results = {}
    for place, device in {"cpu": "cpu", "whole": DEVICE, "streamed": DEVICE}.items():
        backend.free = 10 if place == "streamed" else 1 << 40
        Staged._request = lambda *given, device=device: replace(request(*given), device=device)
        jobs = {
            "weights": (models.staged, Recording, half, {"needs_device": device != "cpu"}),
            "onnx": (models.staged, Recording, {"format": "onnx"}, {"needs_device": False}),
            "native": (tiny.staged, half | {"format": "native"}),
        }
        for name, (make, *arguments) in jobs.items():
            Recording.devices.clear()
            artifact = make(root, *arguments, **({} if name == "native" else keys))
            assert not (warnings := artifact.warnings()), warnings
            error = artifact.check()["outputs"]["error"]
            file = artifact.path / "model.safetensors" if name == "native" else artifact.path
            found = {"error": error, "bytes": hash(file.read_bytes()), "devices": sorted(Recording.devices)}
            results.setdefault(name, {})[place] = found
    (root / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    from tests.checks import other_device

    other_device.main(Path(sys.argv[1]))
