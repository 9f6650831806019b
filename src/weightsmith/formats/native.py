"""`format: native`: what the loader of the recipe's kind opens."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from msgspec.structs import replace

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import NeedsModelError, WeightsmithError, missing_extra
from weightsmith.formats import native_components as components
from weightsmith.formats.base import Details, Layout, Uses
from weightsmith.formats.kind_loader import as_its_loader_runs_it, reopened_model, require_opens
from weightsmith.formats.search_space import SearchSpace
from weightsmith.formats.weights_format import WeightsFormat
from weightsmith.models.kinds.base import ModelKind, NativeStorage
from weightsmith.models.kinds.components import ComponentKind
from weightsmith.models.kinds.registry import kind_names, kind_of
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import Size, doc
from weightsmith.schema.source import Variant
from weightsmith.storage.libraries import library_version
from weightsmith.text import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.quantized_folder import QuantizedFolder
    from weightsmith.models.runner import Runner
    from weightsmith.tensors.weights import Weights

# From the most lossy to the least.
Quantize = Literal["int4", "fp8", "int8"]
# The keys that only some kinds follow.
_KIND_KEYS = ("shard_size", "variant", "quantize")


class NativeOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: native`."""

    shard_size: Annotated[Size | None, doc("The largest weights file of a folder. Default: 5GB.")] = None
    variant: Annotated[Variant | None, doc("Goes into the weights files' names, such as fp16.")] = None
    quantize: Annotated[Quantize | None, doc("For transformers: a scheme of compressed-tensors.")] = None


class NativeFormat(WeightsFormat[NativeOptions]):
    """Weights in a library's own layout. The kind writes and reads them."""

    options_type = NativeOptions
    needs_kind = True
    is_renamable = True

    # With `quantize`, `encoded` sets it.
    _quantized: QuantizedFolder | None = None
    # The components that would overflow in float16. `write` finds them, and `check` reads the details.
    _in_float32: tuple[str, ...] = ()

    @cached_property
    def kind(self) -> ModelKind[Any]:
        """The recipe's kind without its files, for planning. `materials.kind()` also has the files."""
        return kind_of(self.job.spec)

    def layout(self) -> Layout:
        default_file = self.job.name + (self.kind.native_suffix or "")
        return dataclasses.replace(super().layout(), default_file=default_file)

    def validate(self) -> None:
        name = self.job.spec.kind_name
        if self.job.spec.kind is None:
            raise NeedsModelError(f"format native needs the recipe to have `kind`: {', '.join(kind_names())}")
        if self.kind.native_suffix is None:
            raise WeightsmithError(f"kind {name} has no native format")
        unsupported = tuple(key for key in _KIND_KEYS if key not in self.kind.native_keys)
        self.refuse_keys(unsupported, f"the loader of kind {name} takes no such files")
        if self.options.shard_size == 0:
            raise WeightsmithError("shard_size can't be 0. Give a size such as 5GB, or leave the key out.")
        if not self.options.quantize:
            super().validate()
        elif not self.options.dtype:
            self.refuse_keys(("on_overflow",), "nothing is cast without dtype")

    def is_lossy(self) -> bool:
        return self.options.quantize is not None or super().is_lossy()

    def uses(self) -> Uses:
        return Uses(
            model=self.kind.native_needs_library or self._tries_float16, kind=True, only_structure=True
        )

    @property
    def _tries_float16(self) -> bool:
        """Whether each of the model's components is run in float16 before it is cast."""
        is_half = self.options.dtype == "float16"
        return isinstance(self.kind, ComponentKind) and is_half and self.options.check.run

    def libraries(self) -> tuple[str, ...]:
        if self.options.quantize:
            # They say which layers are quantized.
            return (*super().libraries(), *self.kind.libraries)
        return super().libraries()

    def check_libraries(self) -> tuple[str, ...]:
        if self.options.quantize:
            return self.kind.quantized_libraries
        return ()

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        # This is the last call before the model is loaded.
        for name in self.check_libraries():
            if self.options.check.run and not library_version(name):
                raise missing_extra("checking a quantized folder", name, name)
        if self._tries_float16:
            return {"the trial in float16": "made"}
        return {}

    def search_space(self) -> SearchSpace | None:
        if "quantize" not in self.kind.native_keys:
            return None
        plain: dict[str, Any] = {"quantize": None, "keep_dtype": []}
        space = SearchSpace(plain, [{"quantize": name} for name in get_args(Quantize)])
        # The loader unpacks the weights, so its times say nothing about a server's.
        space.goals = ("size",)
        return space

    def copied_entries(self) -> Collection[str]:
        return self.kind.copied_entries()

    def weights_to_write(self, materials: Materials) -> Weights:
        weights = materials.kind().native_weights(materials.weights())
        if not self._in_float32:
            return weights
        return components.in_float32(weights, self._in_float32)

    def cast_options(self, materials: Materials) -> ArtifactOptions:
        spared = (f"{name}.*" for name in self._in_float32)
        return replace(super().cast_options(materials), keep_dtype=(*self.options.keep_dtype, *spared))

    def write(self, materials: Materials, path: Path) -> Details:
        if self._tries_float16:
            self._in_float32 = components.overflowing(materials)
        return super().write(materials, path)

    def encoded(self, weights: Weights, materials: Materials) -> Weights:
        if not self.options.quantize:
            return weights
        from weightsmith.formats.quantized_folder import quantized_folder

        self._quantized = quantized_folder(weights, self.options.quantize, materials)
        return self._quantized.weights

    def write_weights(self, weights: Weights, materials: Materials, path: Path) -> Details:
        if self.kind.native_needs_library:
            self.kind.require_libraries()
        details: Details = {"kind": self.job.spec.kind_name}
        storage = NativeStorage(self.options.shard_size, variant=self.options.variant)
        if isinstance(self.kind, ComponentKind):
            return details | components.write(weights, self._in_float32, materials, path, storage)
        if self._quantized:
            storage = dataclasses.replace(
                storage, config=self._quantized.config, scales=self._quantized.scales
            )
            details["quantization"] = self._quantized.details
        return details | materials.kind().store_native(weights, path, materials.threads, storage)

    def summary(self, details: Details) -> str:
        notes: list[str | None] = [self.options.quantize]
        if "shards" in details:
            notes.append(counted(details["shards"], "shard"))
        notes += (f"{name} in float32" for name in details.get("in_float32", ()))
        return ", ".join(filter(None, [*notes, super().summary(details)]))

    def read(self, path: Path) -> Weights:
        if self.options.quantize:
            raise WeightsmithError(
                f"'{self.job.name}' is quantized, so it can't give the model's weights back. "
                "Leave `from` out, or name an artifact that is not quantized."
            )
        return self.read_back(path)

    def read_back(self, path: Path) -> Weights:
        return self.kind.read_native(path)

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        self._in_float32 = tuple(details.get("in_float32", ()))
        results = super().check(materials, path, details)
        if isinstance(self.kind, ComponentKind):
            components.check(self.expected(materials), self._in_float32, materials, path)
        if self._quantized:
            self._quantized.check_config(path)
        if not self.options.check.run:
            return results
        if not self.job.spec.runnable:
            require_opens(materials, path)
        return results | {"reopened": {"kind": self.job.spec.kind_name}}

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        return as_its_loader_runs_it(super().check_plan(materials, path, details), materials, path)

    def runner(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Runner]:
        return reopened_model(materials, path, materials.kind().reopen)
