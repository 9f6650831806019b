"""What `weightsmith tune` tries for ONNX: each precision whole, then with more bits for the worst layers."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from weightsmith.errors import listing
from weightsmith.formats.onnx.options import (
    DEFAULT_BLOCK_SIZE,
    EXPORT_DEFAULTS,
    INT8_BLOCK_SIZE,
    QUANTIZE_KEYS,
    OnnxOptions,
    quantization_name,
)
from weightsmith.formats.search_space import Ladder, Search, SearchSpace, Step

if TYPE_CHECKING:
    from weightsmith.formats.onnx.sensitivity import LayerRanking

_FLOAT16: Step = {"dtype": "float16"}
_DYNAMIC: Step = {"quantize": "dynamic"}
_INT4: Step = {"quantize": "int4"}
# In each precision, and in a layer that one of the last two keys names. A block has one float32 scale.
_BYTES_PER_WEIGHT = {
    "float16": 2,
    "dynamic": 1,
    "static": 1,
    "int4": 0.5 + 4 / DEFAULT_BLOCK_SIZE,
    "keep_dtype": 4,
    "keep_int8": 1 + 4 / INT8_BLOCK_SIZE,
}
# The plain artifact has applied these keys, so its variants turn them off.
_ALREADY_APPLIED: Step = {"keep": [], "drop": [], "prune": None, "simplify": False, "initializers": {}}


class OnnxSpace(SearchSpace):
    """The precisions of an ONNX artifact. The plain one is float32."""

    def __init__(self, options: OnnxOptions, allows_int4: bool) -> None:
        plain: Step = dict.fromkeys(key for keys in QUANTIZE_KEYS.values() for key in keys)
        plain |= {
            "quantize": None,
            "dtype": None,
            "keep_dtype": [],
            "keep_int8": [],
            "on_overflow": "error",
            "calibration": {},
        }
        super().__init__(plain)
        self._options = options
        self._allows_int4 = allows_int4

    def ladders(self, search: Search) -> Iterator[Ladder]:
        return _Strategy(search, self._options, self._allows_int4).ladders()

    def as_variant(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | _ALREADY_APPLIED | dict.fromkeys(EXPORT_DEFAULTS)

    def label(self, step: Step) -> str:
        if "quantize" in step:
            words = [quantization_name(step["quantize"])]
        else:
            words = [step.get("dtype", "float32")]
        if "calibration_method" in step:
            words.append(step["calibration_method"])
        if "block_size" in step:
            words.append(f"blocks of {step['block_size']}")
        if "keep_int8" in step:
            words.append(f"8 bits for {listing(step['keep_int8'], 2)}")
        if "keep_dtype" in step:
            words.append(f"keeping {listing(step['keep_dtype'], 2)}")
        return ", ".join(words)


class _Strategy:
    """Chooses each next ladder of one search by the trials so far."""

    def __init__(self, search: Search, options: OnnxOptions, allows_int4: bool) -> None:
        self._search = search
        self._options = options
        self._allows_int4 = allows_int4

    @cached_property
    def _layers(self) -> LayerRanking:
        from weightsmith.formats.onnx.sensitivity import LayerRanking

        return LayerRanking(self._search)

    def ladders(self) -> Iterator[Ladder]:
        """First each quantizer on all layers, then mixed precisions, and float16 last."""
        search = self._search
        convolutions = self._layers.share_of_convolutions
        uniform_steps = [_DYNAMIC]
        yield [_DYNAMIC]
        if self._allows_int4 and convolutions < 0.5:
            uniform_steps.append(_INT4)
            yield from self._int4_ladders()
        # Without convolutions, static int8 is no smaller than dynamic.
        if convolutions or search.goal == "latency" or self._options.quantize == "static":
            best_static = yield from self._static_ladders()
            uniform_steps.append(best_static)

        if _INT4 in uniform_steps and search.goal == "size":
            yield self._mixed_ladder(_INT4, "keep_int8")
        # Start with the precision that missed by least. Its result rules out many candidates of the others.
        for step in sorted(uniform_steps, key=self._error):
            yield self._mixed_ladder(step, "keep_dtype")

        float16_size = _BYTES_PER_WEIGHT["float16"] * self._layers.sizes.total()
        if search.best is None or search.best.size > float16_size:
            yield [_FLOAT16]
            yield self._mixed_ladder(_FLOAT16, "keep_dtype")

    def _int4_ladders(self) -> Iterator[Ladder]:
        """The default block size. Then, for size, larger blocks if that fits, and else a smaller one."""
        yield [_INT4]
        if self._search.goal == "size":
            block_sizes = (256, 128, 64) if self._fits(_INT4) else (16,)
            yield [_INT4 | {"block_size": size} for size in block_sizes]

    def _static_ladders(self) -> Generator[Ladder, None, Step]:
        """Each calibration method, until one fits. Returns the best step."""
        minmax: Step = {"quantize": "static"}
        # What the recipe says about its data and its runtime still holds.
        if self._options.calibration:
            minmax["calibration"] = self._options.calibration
        if self._options.activations:
            minmax["activations"] = self._options.activations
        tried = [minmax]
        yield [minmax]
        for method in ("percentile", "entropy"):
            if not any(self._fits(step) for step in tried) and self._could_win(minmax):
                tried.append(minmax | {"calibration_method": method})
                yield [tried[-1]]
        return min(tried, key=lambda step: (not self._passes(step), self._error(step)))

    def _mixed_ladder(self, step: Step, key: str) -> Ladder:
        """For a step that has failed: steps that name ever more of the worst layers in `key`."""
        search = self._search
        trial = search.trial(step)
        if trial is None or trial.passes or not self._could_win(step):
            return []
        mode = step.get("quantize") or step["dtype"]
        layers = self._layers.ranked(mode)
        if key == "keep_dtype":
            # With every layer in float32, it would be the plain artifact again.
            layers = layers[:-1]
        spare_bytes = math.inf
        if search.best and search.goal == "size":
            spare_bytes = search.best.size - trial.size

        ladder = []
        added_bytes = 0.0
        for count, name in enumerate(layers, 1):
            added_bytes += self._layers.sizes[name] * (_BYTES_PER_WEIGHT[key] - _BYTES_PER_WEIGHT[mode])
            if added_bytes < spare_bytes:
                ladder.append(step | {key: layers[:count]})
        return ladder

    def _could_win(self, step: Step) -> bool:
        """Whether the step was built, and would be the best so far if it passed."""
        trial = self._search.trial(step)
        best = self._search.best
        if trial is None:
            return False
        if best is None:
            return True
        if self._search.goal == "size":
            return trial.size < best.size
        return trial.median_ms < best.median_ms

    def _fits(self, step: Step) -> bool:
        trial = self._search.trial(step)
        return trial is not None and trial.fits

    def _passes(self, step: Step) -> bool:
        trial = self._search.trial(step)
        return trial is not None and trial.passes

    def _error(self, step: Step) -> float:
        trial = self._search.trial(step)
        return math.inf if trial is None else trial.error
