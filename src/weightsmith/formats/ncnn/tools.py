"""What runs in ncnn's Python, which may have no Weightsmith."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# ncnn's word for "this blob has no batch axis".
_NO_BATCH = 233


def convert(source: str, path: str, half: bool, shapes: str, names: dict[str, str]) -> dict[str, int | None]:
    """`names` replace pnnx's in0 and out0. Returns the batch axis of each, which the files don't hold."""
    import ncnn

    # Importing pnnx would import torch, which its program doesn't need.
    package = find_spec("pnnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'pnnx'")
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
    axes = dict(re.findall(r"\b((?:in|out)\d+)\.numpy\(\)?(?:, )?batch_index=(\d+)", usage))
    return {name: None if int(axes[blob]) == _NO_BATCH else int(axes[blob]) for blob, name in names.items()}


def load(
    path: str, half: bool, threads: int, batch_axes: dict[str, int | None], outputs: list[dict[str, Any]]
) -> Callable[[dict[str, Any]], list[Any]]:
    import ncnn
    import numpy as np

    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = net.opt.use_bf16_packed = False
    # These are on unless they are turned off, whatever the file holds.
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = half
    if net.load_param(path) or net.load_model(str(Path(path).with_suffix(".bin"))):
        raise RuntimeError("ncnn refuses the files")
    axes = {name: _NO_BATCH if axis is None else axis for name, axis in batch_axes.items()}

    def run(inputs: dict[str, Any]) -> list[Any]:
        results = []
        with net.create_extractor() as extractor:
            for name, array in inputs.items():
                given = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)
                if extractor.input(name, ncnn.Mat(given, batch_index=axes[name]).clone()):
                    raise RuntimeError(f"it has no input '{name}'")
            for port in outputs:
                status, mat = extractor.extract(port["name"])
                if status:
                    raise RuntimeError(f"ncnn can't compute '{port['name']}' (status {status})")
                results.append(mat.numpy(batch_index=axes[port["name"]]).astype(port["dtype"]))
        return results

    return run
