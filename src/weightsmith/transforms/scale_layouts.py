"""Which elements of a quantized weight share each of its scales.

The shapes alone often leave that open: two scales for a row of 192 elements may serve 96 each, or 128 and
64. So the recipe is asked first, then the model's configuration, and the shapes only count if they allow
one reading.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from weightsmith.errors import WeightsmithError

Shape = tuple[int, ...]
# How many elements along each axis share a scale.
Block = tuple[int, ...]

_WHOLE_AXIS = -1
_ROWS = (1, _WHOLE_AXIS)
# The block of DeepSeek's scheme, and so the default of transformers' `fp8`.
_FP8_BLOCK = (128, 128)
# Kernels want blocks in multiples of this, so only such a length leaves a short block at an axis's end.
_ALIGNMENT = 8


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a model's config.json says about its quantization, wherever it does. Empty if nothing."""
    for level in (config, _mapping(config.get("text_config"))):
        for key in ("quantization_config", "compression_config"):
            if found := _mapping(level.get(key)):
                return found
    return {}


def scale_block(
    name: str, shape: Shape, scale_name: str, scale_shape: Shape, written: Block, scheme: Mapping[str, Any]
) -> Block:
    """The block of one weight. `written` is `source.scale_block`, and `scheme` the quantization_config."""
    problem = f"source.fold: {name!r} is {list(shape)}, and its scale is {list(scale_shape)}"
    if 0 in shape:
        raise WeightsmithError(f"{problem}, which doesn't fit it")
    if math.prod(scale_shape) == 1:
        return shape
    configured = _configured_blocks(name, scale_name, scheme)
    for stated in ([written], configured):
        fitting = {block for each in stated if (block := _fitted(each, shape, scale_shape))}
        if len(fitting) == 1:
            return fitting.pop()

    readings = _readings(shape, scale_shape)
    if not readings:
        raise WeightsmithError(
            f"{problem}, which doesn't fit it. If the scales were saved without some of their axes, say how "
            "many elements along each axis share one in source.scale_block."
        )
    first = readings[0]
    is_blocked = any(1 < length < size for length, size in zip(first, shape, strict=True))
    if is_blocked and (stated_blocks := [block for block in (written, *configured) if block]):
        origin = "source.scale_block" if written else "config.json"
        raise WeightsmithError(
            f"{problem}, which doesn't fit the blocks of {list(stated_blocks[0])} in {origin}. If those are "
            f"wrong, set the right ones, such as `source.scale_block: {_spelled(first, shape)}`."
        )
    is_even = all(size % length == 0 for size, length in zip(shape, first, strict=True))
    if is_even and len(readings) == 1:
        return first
    # Only transformers' `fp8` has `weight_scale_inv`. Its default holds unless an even grid contradicts it.
    default = _fitted(_FP8_BLOCK, shape, scale_shape) if scale_name.endswith("_scale_inv") else None
    if default and is_blocked and (default == first or not is_even):
        return default
    lines = " or ".join(f"`source.scale_block: {_spelled(block, shape)}`" for block in readings[:3])
    raise WeightsmithError(
        f"{problem}. That doesn't settle which elements share a scale, and no quantization_config in a "
        "config.json beside the checkpoint does. Say how many do along each axis, with -1 for a whole axis, "
        f"such as {lines}."
    )


def _configured_blocks(name: str, scale_name: str, scheme: Mapping[str, Any]) -> list[Block]:
    """The blocks that the library which wrote the weight may have given it."""
    if scale_name.endswith("SCB") or scheme.get("quant_method") == "fbgemm_fp8":
        return [_ROWS]
    if "weight_block_size" in scheme:
        return [_as_block(scheme["weight_block_size"])]
    if scheme.get("quant_method") == "fp8":
        return [_FP8_BLOCK]
    groups = [_mapping(group) for group in _mapping(scheme.get("config_groups")).values()]
    module = name.rpartition(".")[0]
    # compressed-tensors prefers a group that names the module to one that names its class.
    naming = [group for group in groups if _names_module(group.get("targets"), module)]
    by_class = [group for group in groups if _names_a_class(group.get("targets"))]
    return [_group_block(_mapping(group.get("weights"))) for group in naming or by_class or groups]


def _names_a_class(targets: Any) -> bool:
    return isinstance(targets, list) and any(re.fullmatch(r"[A-Z]\w*", str(target)) for target in targets)


def _names_module(targets: Any, module: str) -> bool:
    """Whether one of compressed-tensors' `targets` is the module's name, or a pattern that matches it."""
    if not isinstance(targets, list):
        return False
    for target in map(str, targets):
        try:
            if target == module or (target.startswith("re:") and re.match(target[3:], module)):
                return True
        except re.error as error:
            raise WeightsmithError(
                f"config.json: the target {target!r} in quantization_config is no valid pattern: {error}"
            ) from None
    return False


def _group_block(settings: Mapping[str, Any]) -> Block:
    """The block for the `weights` of one of compressed-tensors' `config_groups`. Empty if they name none."""
    strategy = settings.get("strategy")
    if strategy == "block":
        return _as_block(settings.get("block_structure"))
    if strategy == "channel":
        return _ROWS
    if strategy in ("group", None):
        return _as_block([1, settings.get("group_size")])
    return ()


def _as_block(value: Any) -> Block:
    """A configuration's value as a block, or an empty one if it is none. Older files write `128x128`."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", value):
        value = list(map(int, value.split("x")))
    if not isinstance(value, list):
        return ()
    if all(type(length) is int and (length > 0 or length == _WHOLE_AXIS) for length in value):
        return tuple(value)
    return ()


def _fitted(stated: Block, shape: Shape, scale_shape: Shape) -> Block | None:
    """The stated block with a length for each of the weight's axes, if it gives these scales."""
    spare = len(shape) - len(stated)
    if not stated or spare < 0:
        return None
    # Further axes are those of stacked experts, which come first, or of a kernel, which come last.
    for padded in ((1,) * spare + stated, stated + (_WHOLE_AXIS,) * spare):
        block = tuple(
            size if length == _WHOLE_AXIS else min(length, size)
            for length, size in zip(padded, shape, strict=True)
        )
        grid = grid_of(shape, block)
        # Axes with a single scale are often left out.
        is_squeezed = len(scale_shape) < len(shape) and _without_ones(grid) == _without_ones(scale_shape)
        if grid == scale_shape or is_squeezed:
            return block
    return None


def grid_of(shape: Shape, block: Block) -> Shape:
    """How many scales there are along each axis."""
    return tuple(math.ceil(size / length) for size, length in zip(shape, block, strict=True))


def _readings(shape: Shape, scale_shape: Shape) -> list[Block]:
    """Blocks that would give these scales. There is more than one if the shapes allow that."""
    if len(scale_shape) != len(shape):
        # Some axes have a scale for each index, and the others were left out.
        sizes = _without_ones(scale_shape)
        return [
            tuple(1 if axis in axes else size for axis, size in enumerate(shape))
            for axes in combinations(range(len(shape)), len(sizes))
            if tuple(shape[axis] for axis in axes) == sizes
        ]
    lengths = [_block_lengths(size, count) for size, count in zip(shape, scale_shape, strict=True)]
    if not all(lengths):
        return []
    return list(dict.fromkeys(tuple(each[end] for each in lengths) for end in (0, -1)))


def _block_lengths(size: int, count: int) -> list[int]:
    """The even length of `count` blocks along an axis, and a likely one that leaves the last block short."""
    if count == 1:
        return [size]
    if not 0 < count <= size:
        return []
    fitting = range(math.ceil(size / count), math.ceil(size / (count - 1)))
    if not fitting:
        return []
    # The roundest number is the likeliest.
    roundest = max(fitting[1:] or fitting, key=lambda length: length & -length)
    lengths = [size // count] if size % count == 0 else []
    if not lengths or roundest % _ALIGNMENT == 0:
        lengths.append(roundest)
    return lengths


def _spelled(block: Block, shape: Shape) -> list[int]:
    """The block as `source.scale_block` has it."""
    return [_WHOLE_AXIS if length == size > 1 else length for length, size in zip(block, shape, strict=True)]


def _without_ones(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
