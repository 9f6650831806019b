"""What `weightsmith tune` tries for ONNX: each precision whole, then with more bits for the worst layers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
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
    from weightsmith.formats.onnx.sensitivity import Layers

_HALF: Step = {"dtype": "float16"}
_DYNAMIC: Step = {"quantize": "dynamic"}
_INT4: Step = {"quantize": "int4"}
# The bytes that a weight takes in each precision, and in a layer that one of the two keys names.
_BYTES = {"float16": 2, "dynamic": 1, "static": 1, "int4": 0.5 + 4 / DEFAULT_BLOCK_SIZE}
_BYTES |= {"keep_dtype": 4, "keep_int8": 1 + 4 / INT8_BLOCK_SIZE}
# The plain artifact has been through these.
_DONE: Step = {"keep": [], "drop": [], "prune": None, "simplify": False, "initializers": {}}


class OnnxSpace(SearchSpace):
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
        self._options, self._allows_int4 = options, allows_int4

    def ladders(self, search: Search) -> Iterator[Ladder]:
        return _Ladders(search, self._options, self._allows_int4).all()

    def as_variant(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | _DONE | dict.fromkeys(EXPORT_DEFAULTS)

    def label(self, step: Step) -> str:
        words = [quantization_name(step["quantize"]) if "quantize" in step else step.get("dtype", "float32")]
        words += [step["calibration_method"]] if "calibration_method" in step else []
        words += [f"blocks of {step['block_size']}"] if "block_size" in step else []
        words += [f"8 bits for {listing(step['keep_int8'], 2)}"] if "keep_int8" in step else []
        words += [f"keeping {listing(step['keep_dtype'], 2)}"] if "keep_dtype" in step else []
        return ", ".join(words)


class _Ladders:
    def __init__(self, search: Search, options: OnnxOptions, allows_int4: bool) -> None:
        self._search, self._options, self._allows_int4 = search, options, allows_int4

    @cached_property
    def _layers(self) -> Layers:
        from weightsmith.formats.onnx.sensitivity import Layers

        return Layers(self._search)

    def all(self) -> Iterator[Ladder]:
        search, options, convolutions = self._search, self._options, self._layers.share_of_convolutions
        whole = [_DYNAMIC]
        yield [_DYNAMIC]
        if self._allows_int4 and convolutions < 0.5:
            whole.append(_INT4)
            yield [_INT4]
            if search.goal == "size":
                sizes = (256, 128, 64) if self._fits(_INT4) else (16,)
                yield [_INT4 | {"block_size": size} for size in sizes]
        # Without convolutions, static int8 is no smaller than dynamic.
        if convolutions or search.goal == "latency" or options.quantize == "static":
            # What the recipe says about its data and its runtime still holds.
            given = {key: getattr(options, key) for key in ("calibration", "activations")}
            tried = [{"quantize": "static"} | {key: value for key, value in given.items() if value}]
            yield tried[:1]
            for method in ("percentile", "entropy"):
                if not any(map(self._fits, tried)) and self._could_win(tried[0]):
                    tried.append(tried[0] | {"calibration_method": method})
                    yield tried[-1:]
            whole.append(min(tried, key=lambda step: (not self._passes(step), self._error(step))))
        if _INT4 in whole and search.goal == "size":
            yield self._mixed(_INT4, "keep_int8")
        # Start with the precision that missed by least. Its result rules out many candidates of the others.
        for step in sorted(whole, key=self._error):
            yield self._mixed(step)
        if not search.best or search.best.size > 2 * sum(self._layers.sizes.values()):
            yield [_HALF]
            yield self._mixed(_HALF)

    def _mixed(self, step: Step, key: str = "keep_dtype") -> Ladder:
        """Each rung names one more layer in `key`."""
        search, trial = self._search, self._search.trial(step)
        if trial is None or trial.passes or not self._could_win(step):
            return []
        mode, sizes = step.get("quantize") or step["dtype"], self._layers.sizes
        # With every layer in float32, it would be the plain artifact again.
        ranked = self._layers.ranked(mode)[: -1 if key == "keep_dtype" else None]
        growth = accumulate(sizes[name] * (_BYTES[key] - _BYTES[mode]) for name in ranked)
        room = search.best.size - trial.size if search.best and search.goal == "size" else float("inf")
        return [step | {key: ranked[: n + 1]} for n, more in enumerate(growth) if more < room]

    def _could_win(self, step: Step) -> bool:
        trial, best = self._search.trial(step), self._search.best
        if trial is None or best is None:
            return trial is not None
        return trial.size < best.size if self._search.goal == "size" else trial.median_ms < best.median_ms

    def _fits(self, step: Step) -> bool:
        return bool((trial := self._search.trial(step)) and trial.fits)

    def _passes(self, step: Step) -> bool:
        return bool((trial := self._search.trial(step)) and trial.passes)

    def _error(self, step: Step) -> float:
        return trial.error if (trial := self._search.trial(step)) else float("inf")
