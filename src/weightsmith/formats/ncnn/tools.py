"""What runs in ncnn's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# ncnn's word for "this blob has no batch axis".
_NO_BATCH = 233

Arrays = dict[str, Any]


def convert(source: str, path: str, half: bool, inputs: Arrays, outputs: Arrays) -> dict[str, int | None]:
    """`inputs` and `outputs` are an example's. Returns the batch axis of each, which the files don't hold."""
    import ncnn

    # Importing pnnx would import torch, which its program doesn't need.
    package = find_spec("pnnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'pnnx'")
    names = {f"in{index}": name for index, name in enumerate(inputs)}
    names |= {f"out{index}": name for index, name in enumerate(outputs)}
    shapes = ",".join(f"{list(x.shape)}{x.dtype.kind}{x.itemsize * 8}" for x in inputs.values())
    shapes = shapes.replace(" ", "").replace("b8", "bool")
    folder, stem = Path(source).parent, Path(source).stem
    command = [str(Path(package.origin).with_name("pnnx")), Path(source).name, f"inputshape={shapes}"]
    done = subprocess.run([*command, f"fp16={half:d}"], cwd=folder, stderr=subprocess.PIPE, text=True)
    print(done.stderr)
    if done.returncode:
        raise RuntimeError(f"pnnx ended with {done.returncode}: {' '.join(done.stderr.splitlines()[-4:])}")

    magic, counts, *lines = (folder / f"{stem}.ncnn.param").read_text().splitlines()
    layers = [line.split() for line in lines]
    # pnnx succeeds whatever it meets, and leaves torch's name on a layer that it couldn't convert.
    if unknown := [layer[0] for layer in layers if ncnn.layer_to_index(layer[0]) < 0]:
        raise NotImplementedError(*([name for name in unknown if not name.startswith("pnnx.")] or unknown))
    for layer in layers:
        blobs = slice(4, 4 + int(layer[2]) + int(layer[3]))
        layer[blobs] = [names.get(blob, blob) for blob in layer[blobs]]
    Path(path).write_bytes("\n".join([magic, counts, *map(" ".join, layers), ""]).encode())
    shutil.move(folder / f"{stem}.ncnn.bin", Path(path).with_suffix(".bin"))

    usage = (folder / f"{stem}_ncnn.py").read_text()
    said = dict(re.findall(r"\b((?:in|out)\d+)\.numpy\(\)?(?:, )?batch_index=(\d+)", usage))
    axes = {name: int(said[blob]) for blob, name in names.items()}
    # pnnx loses track of the batch in some outputs, such as an LSTM's state, so the example decides.
    for name, mat in _extract(_open(path, False, 1), inputs, axes, list(outputs)).items():
        choices = (axes[name], _NO_BATCH, *range(len(mat.numpy().shape) + 1))
        axes[name] = min(choices, key=partial(_distance, mat, outputs[name]))
    return {name: None if axis == _NO_BATCH else axis for name, axis in axes.items()}


def load(
    path: str, half: bool, threads: int, batch_axes: dict[str, int | None], outputs: list[dict[str, Any]]
) -> Callable[[Arrays], list[Any]]:
    net = _open(path, half, threads)
    axes = {name: _NO_BATCH if axis is None else axis for name, axis in batch_axes.items()}

    def run(inputs: Arrays) -> list[Any]:
        mats = _extract(net, inputs, axes, [port["name"] for port in outputs])
        arrays = (_array(mats[port["name"]], axes[port["name"]], port["shape"]) for port in outputs)
        return [array.astype(port["dtype"]) for array, port in zip(arrays, outputs, strict=True)]

    return run


def _open(path: str, half: bool, threads: int) -> Any:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = net.opt.use_bf16_packed = False
    # These are on unless they are turned off, whatever the file holds.
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = half
    if net.load_param(path) or net.load_model(str(Path(path).with_suffix(".bin"))):
        raise RuntimeError("ncnn refuses the files")
    return net


def _extract(net: Any, inputs: Arrays, axes: dict[str, int], names: list[str]) -> dict[str, Any]:
    import ncnn
    import numpy as np

    mats = {}
    with net.create_extractor() as extractor:
        for name, array in inputs.items():
            given = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)
            if extractor.input(name, ncnn.Mat(given, batch_index=axes[name]).clone()):
                raise RuntimeError(f"it has no input '{name}'")
        for name in names:
            status, mats[name] = extractor.extract(name)
            if status:
                raise RuntimeError(f"ncnn can't compute '{name}' (status {status})")
    return mats


def _array(mat: Any, axis: int, shape: Sequence[int]) -> Any:
    """ncnn has no scalars, and doesn't keep every axis of size 1."""
    array = mat.numpy(batch_index=axis)
    return array.reshape(shape) if [n for n in shape if n != 1] == list(array.squeeze().shape) else array


def _distance(mat: Any, expected: Any, axis: int) -> tuple[float, bool]:
    array = _array(mat, axis, expected.shape)
    distance = float(abs(array - expected).sum()) if array.shape == expected.shape else float("inf")
    return distance, mat.numpy(batch_index=axis).shape != expected.shape
