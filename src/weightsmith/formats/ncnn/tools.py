"""What runs in ncnn's Python, which may have no Weightsmith."""

from __future__ import annotations

import math
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from typing import Any

# ncnn's batch index for a blob that has no batch axis.
_NO_BATCH = 233
# ncnn's numbers for these types, in a Cast layer.
_FLOAT32 = 1
_FLOAT16 = 2
# These compute nothing, and may pass on integers, which a blob doesn't tell from floats.
_MOVING_LAYERS = {
    "Input", "MemoryData", "Split", "Noop", "Reshape", "Flatten", "Squeeze", "ExpandDims", "Permute", "Crop",
    "Slice", "Concat", "Tile", "Flip",
}  # fmt: skip

Arrays = dict[str, Any]


def convert(
    source: str, path: str, half: bool, inputs: Arrays, outputs: Arrays, other_inputs: Arrays | None
) -> dict[str, int | None]:
    """Convert the TorchScript file at `source` to the .param at `path`, and a .bin beside it.

    `inputs` and `outputs` are an example's. Returns the batch axis of each, which the files don't hold.
    pnnx makes a constant of every size, but for those that are different for `other_inputs`.
    """
    # The recipe's name for each blob that pnnx numbers.
    names = {f"in{index}": name for index, name in enumerate(inputs)}
    names |= {f"out{index}": name for index, name in enumerate(outputs)}
    folder = Path(source).parent
    stem = Path(source).stem

    _run_pnnx(Path(source), inputs, other_inputs, half)
    _write_param(folder / f"{stem}.ncnn.param", Path(path), names)
    shutil.move(folder / f"{stem}.ncnn.bin", Path(path).with_suffix(".bin"))

    # pnnx states the batch axes only in the example script that it writes.
    script = (folder / f"{stem}_ncnn.py").read_text("utf-8")
    stated = dict(re.findall(r"\b((?:in|out)\d+)\.numpy\(\)?(?:, )?batch_index=(\d+)", script))
    axes = {name: int(stated[blob]) for blob, name in names.items()}
    # pnnx loses track of the batch in some outputs, such as an LSTM's state, so the example decides.
    net = _open(path, half=False, threads=1)
    for name, mat in _extract(net, inputs, axes, list(outputs)).items():
        choices = (axes[name], _NO_BATCH, *range(len(mat.numpy().shape) + 1))
        axes[name] = min(choices, key=partial(_distance, mat, outputs[name]))
    return {name: None if axis == _NO_BATCH else axis for name, axis in axes.items()}


def load(
    path: str,
    half: bool,
    rounded: bool,
    threads: int,
    batch_axes: dict[str, int | None],
    outputs: list[dict[str, Any]],
) -> Callable[[Arrays], list[Any]]:
    """A function that runs the model. `outputs` has each output's name, dtype and shape.

    With `half`, ncnn uses float16 if this processor has it. With `rounded`, each layer's result is rounded
    to float16 on any processor.
    """
    net = _open(path, half, threads, rounded)
    axes = {name: _NO_BATCH if axis is None else axis for name, axis in batch_axes.items()}

    def run(inputs: Arrays) -> list[Any]:
        mats = _extract(net, inputs, axes, [port["name"] for port in outputs])
        arrays = []
        for port in outputs:
            array = _array(mats[port["name"]], axes[port["name"]], port["shape"])
            arrays.append(array.astype(port["dtype"]))
        return arrays

    return run


def _run_pnnx(source: Path, inputs: Arrays, other_inputs: Arrays | None, half: bool) -> None:
    """pnnx writes its files beside `source`."""
    # Importing pnnx would import torch, which its program doesn't need.
    package = find_spec("pnnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'pnnx'")
    program = Path(package.origin).with_name("pnnx")
    command = [str(program), source.name, f"inputshape={_shapes(inputs)}", f"fp16={half:d}"]
    if other_inputs:
        command.append(f"inputshape2={_shapes(other_inputs)}")
    result = subprocess.run(command, cwd=source.parent, stderr=subprocess.PIPE, text=True, errors="replace")
    print(result.stderr)
    if result.returncode:
        raise RuntimeError(_describe_failure(result.returncode, result.stderr))


def _shapes(inputs: Arrays) -> str:
    """Such as `[1,3,8,8]f32,[1,5]i64`."""
    shapes = (f"{list(array.shape)}{array.dtype.kind}{array.itemsize * 8}" for array in inputs.values())
    return ",".join(shapes).replace(" ", "").replace("b8", "bool")


def _describe_failure(status: int, output: str) -> str:
    """How pnnx ended, in which of its passes, and with what error."""
    message = f"pnnx exited with status {status}"
    if status < 0:
        message = f"pnnx was killed by {signal.Signals(-status).name}"
    *earlier, rest = re.split(r"^#{5,} (.+)$", output, flags=re.MULTILINE)
    if earlier:
        message += f" in {earlier[-1]}"
    lines = [line.strip() for line in rest.splitlines() if line.strip()]
    _, is_exception, cause = rest.partition("what():")
    if is_exception and "TorchScript interpreter" not in cause:
        return f"{message}: {cause.strip()}"
    # The interpreter's own traceback comes first, and the cause last.
    if lines and (is_exception or status > 0):
        return f"{message}: {lines[-1]}"
    return message


def _write_param(converted: Path, path: Path, names: dict[str, str]) -> None:
    """Copy pnnx's .param with the blobs renamed. Raises NotImplementedError for layers that ncnn lacks."""
    import ncnn

    magic, counts, *lines = converted.read_text("utf-8").splitlines()
    # Each has its type, its name, the numbers of its inputs and outputs, and then those blobs.
    layers = [line.split() for line in lines]
    # pnnx succeeds whatever it meets, and leaves torch's name on a layer that it couldn't convert.
    unknown = [layer[0] for layer in layers if ncnn.layer_to_index(layer[0]) < 0]
    if unknown:
        from_torch = [name for name in unknown if not name.startswith("pnnx.")]
        raise NotImplementedError(*(from_torch or unknown))
    for layer in layers:
        blobs = slice(4, 4 + int(layer[2]) + int(layer[3]))
        layer[blobs] = [names.get(blob, blob) for blob in layer[blobs]]
    path.write_bytes("\n".join([magic, counts, *map(" ".join, layers), ""]).encode())


def _with_rounding(param: str) -> str:
    """The text of a .param, with a cast to float16 and back after each layer that computes."""
    magic, _counts, *lines = param.splitlines()
    layers = []
    for layer in map(str.split, lines):
        layers.append(layer)
        if layer[0] in _MOVING_LAYERS:
            continue
        first_output = 4 + int(layer[2])
        for position in range(first_output, first_output + int(layer[3])):
            exact = f"weightsmith_exact_{len(layers)}"
            half = f"weightsmith_half_{len(layers)}"
            layers.append(["Cast", exact, "1", "1", exact, half, f"0={_FLOAT32}", f"1={_FLOAT16}"])
            layers.append(["Cast", half, "1", "1", half, layer[position], f"0={_FLOAT16}", f"1={_FLOAT32}"])
            layer[position] = exact
    blobs = sum(int(layer[3]) for layer in layers)
    return "\n".join([magic, f"{len(layers)} {blobs}", *map(" ".join, layers), ""])


def _open(path: str, half: bool, threads: int, rounded: bool = False) -> Any:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = net.opt.use_bf16_packed = False
    # These are on unless they are turned off, whatever the file holds.
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = half
    param = Path(path).read_text(encoding="utf-8")
    if rounded:
        param = _with_rounding(param)
    if net.load_param_mem(param) or net.load_model(str(Path(path).with_suffix(".bin"))):
        raise RuntimeError("ncnn refuses the files")
    return net


def _extract(net: Any, inputs: Arrays, axes: dict[str, int], names: list[str]) -> dict[str, Any]:
    """Run the net, and return the named outputs as ncnn's matrices."""
    import ncnn
    import numpy as np

    mats = {}
    with net.create_extractor() as extractor:
        for name, array in inputs.items():
            dtype = np.float32 if array.dtype.kind == "f" else np.int32
            contiguous = np.ascontiguousarray(array, dtype)
            if extractor.input(name, ncnn.Mat(contiguous, batch_index=axes[name]).clone()):
                raise RuntimeError(f"it has no input '{name}'")
        for name in names:
            status, mats[name] = extractor.extract(name)
            if status:
                raise RuntimeError(f"ncnn can't compute '{name}' (status {status})")
    return mats


def _array(mat: Any, axis: int, shape: Sequence[int | str]) -> Any:
    """A matrix as an array of this shape, in which text stands for any size.

    ncnn has no scalars, and doesn't keep every axis of size 1.
    """
    array = mat.numpy(batch_index=axis)
    if _fits(shape, array.shape):
        return array
    wanted = [size for size in shape if size != 1]
    # It is mostly leading axes that ncnn leaves out or adds, so the last ones are tried first.
    for sizes in reversed(list(combinations(array.shape, len(wanted)))):
        if _fits(wanted, sizes) and math.prod(sizes) == array.size:
            remaining = iter(sizes)
            return array.reshape([1 if size == 1 else next(remaining) for size in shape])
    return array


def _fits(shape: Sequence[int | str], sizes: Sequence[int]) -> bool:
    if len(shape) != len(sizes):
        return False
    return all(isinstance(axis, str) or axis == size for axis, size in zip(shape, sizes, strict=True))


def _distance(mat: Any, expected: Any, axis: int) -> tuple[float, bool]:
    """How badly a batch axis fits: the error in the values, and then whether the shape had to be changed."""
    array = _array(mat, axis, expected.shape)
    error = float("inf")
    if array.shape == expected.shape:
        error = float(abs(array - expected).sum())
    return error, mat.numpy(batch_index=axis).shape != expected.shape
