"""A lower bound for an artifact's size, from the shapes of its weights. No values are read."""

import re
from typing import Any

from weightsmith.formats.base import Format
from weightsmith.formats.materials import Materials
from weightsmith.models.kinds import registry as kinds
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import Tensor

# These store every element of every tensor.
_COMPLETE = ("torch", "safetensors", "bins", "native")
# These leave out what their runtime doesn't need, such as a second head. Half of the weights are counted.
_EXPORTS = ("gguf", "onnx", "torchscript", "pt2", "executorch", "litert", "ncnn", "openvino")
# For a kind of quantization whose name has no number.
_FEWEST_BITS = 4


def least_size(format_: Format[Any], materials: Materials) -> int:
    """The bytes that the artifact takes at least, or 0 if that can't be told before it is written."""
    job = format_.job
    if job.spec.source == "model" or not format_.uses().weights or not _is_predictable(format_):
        return 0
    if format_.parent and not (format_.parent.holds_weights and _is_predictable(format_.parent)):
        return 0
    tensors = materials.selected().names_by_tensor()
    size = sum(tensor.size * _least_bits(format_, tensor) for tensor in tensors) // 8
    if job.format in _EXPORTS:
        return size // 2
    return size


def _is_predictable(format_: Format[Any]) -> bool:
    spec = format_.job.spec
    # A plugin may compress its files, and a file system may compress zeros.
    if (spec.kind and spec.kind_name not in kinds.BUILT_IN) or format_.options.prune:
        return False
    if format_.job.format in _EXPORTS:
        # A method or a submodule may use any small part of the weights.
        return not (spec.call or spec.graphs)
    return format_.job.format in _COMPLETE


def _least_bits(format_: Format[Any], tensor: Tensor) -> int:
    """The fewest bits that one of the tensor's elements may be stored in."""
    options = format_.options
    stored = 8 * tensor.dtype.itemsize
    if not tensor.dtype.is_floating:
        return stored
    if quantize := getattr(options, "quantize", None):
        # Our names for quantized types give their bits: fp8, int4, q5_k_m.
        digit = re.search(r"\d", quantize) if isinstance(quantize, str) else None
        return int(digit[0]) if digit else _FEWEST_BITS
    target = DTYPES.get(format_.target_dtype() or "", tensor.dtype)
    if options.keep_dtype or options.on_overflow == "keep":
        return min(stored, 8 * target.itemsize)
    return 8 * target.itemsize
