"""The interface of a kind, for the built-in ones and for other packages'.

Planning imports a kind's module, so keep NumPy, torch and its library inside the methods that do work.
"""

from __future__ import annotations

import math
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.side_files import convert_card
from weightsmith.schema.kind import KindOptions
from weightsmith.schema.model import GraphSpec, ModelSpec
from weightsmith.storage.libraries import library_version
from weightsmith.storage.store import copy_file

if TYPE_CHECKING:
    import torch
    from torch import nn

    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.models.inputs import Tensors
    from weightsmith.tensors.weights import Weights
    from weightsmith.transforms.lora.merge import Merge
    from weightsmith.transforms.source import LoadedSource
    from weightsmith.transforms.source_model import AdapterOutline, ModelLayout, Shape


KindOptionsT = TypeVar("KindOptionsT", bound=KindOptions, covariant=True)
T = TypeVar("T")
# The shape of each input, by its name.
Shapes = Mapping[str, tuple[int, ...]]
# In parameters.
_MOST_BUILT_WHOLE = 25_000_000


class NoSignatureError(WeightsmithError):
    """The kind can't tell how the model is called. The message says what to write by hand."""


class CannotOpenError(WeightsmithError):
    """The kind's library can't open the checkpoint's own files. The message says why."""


@dataclass(frozen=True)
class Opened:
    """A model that its library has loaded, and the names of the tensors that didn't fit."""

    module: nn.Module
    # Keys of the module's state dict that got no weights.
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class KindSource:
    """Where a kind's model is, on the machine that runs the job."""

    # The folder that the recipe's paths are relative to.
    root: Path
    # The files that `file_patterns` matched, by their names in the model's folder.
    files: Mapping[str, Path]
    open: Callable[[], LoadedSource]


@dataclass(frozen=True)
class Recognized:
    """What `weightsmith init` writes for a source."""

    # The kind's options, besides its name. A Path is written relative to the project.
    options: dict[str, Any] = field(default_factory=dict)
    # Keys of `source`, besides the path.
    source: dict[str, Any] = field(default_factory=dict)
    # Each artifact's keys.
    artifacts: dict[str, dict[str, Any]] = field(
        default_factory=lambda: {"half": {"format": "native", "dtype": "float16"}, "onnx": {"format": "onnx"}}
    )
    # Lines to end the recipe with, such as a comment on what the user has to add.
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class NativeStorage:
    """How the keys in `ModelKind.native_keys` want the weights stored."""

    # The largest size of a weights file. None leaves it to the kind.
    shard_size: int | None = None
    # For quantized weights, the values that the model's configuration needs.
    config: Mapping[str, Any] = field(default_factory=dict)
    # For the name of each quantized tensor, that of its scales. Writing them in that order saves a read.
    scales: Mapping[str, str] = field(default_factory=dict)
    # What goes into the names of the weights files, as `fp16` does in model.fp16.safetensors.
    variant: str | None = None


class Batches(ABC):
    """A kind's samples for one graph, after its own preprocessing.

    It makes a graph's inputs together, such as a batch of tokens and its mask.
    """

    # The number of samples.
    count: int
    # False for made-up values, which say little about a lossy artifact.
    is_real = True
    # True for the pictures and sounds that we draw. They show rounding and overflow as real samples do,
    # but can't vouch for the answers of a lossy artifact.
    is_synthetic = False
    # The most samples to compare unless `check.samples` asks for more, where each one costs much.
    most: int | None = None
    # Multiplies the default tolerances, for a call that feeds the model its own outputs many times.
    error_growth = 1.0
    # For images, each one's file, so that `labels: folders` works.
    files: Sequence[str] = ()

    @abstractmethod
    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        """The samples at `rows`, as inputs of these shapes. `shapes` has every input of the graph."""

    def make_filled(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        """As `make`, to try a size. Padding would hide what goes wrong there, so repeat a short sample."""
        return self.make(rows, shapes)

    def shapes(self, rows: Sequence[int]) -> Shapes:
        """The shapes that these samples have by themselves. Dynamic axes then take those sizes."""
        return {}

    def following(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """For a graph with state: the next step's inputs that no output feeds, such as the next token."""
        return {}

    def compared(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The outputs without the values that mean nothing, such as those for padding."""
        return outputs

    def token_logits(self, inputs: Tensors, outputs: Tensors) -> torch.Tensor | None:
        """For a language model: the logits of the next token, with a row for each position but padding."""
        return None


class ModelKind(Generic[KindOptionsT]):
    """One recipe's model. This class itself is the default kind, where the recipe says everything."""

    options_type: ClassVar[type[KindOptions]] = KindOptions
    # The distributions that it needs. Their versions make artifacts stale.
    libraries: ClassVar[tuple[str, ...]] = ()
    # Whether the recipe names the class under `model`. Otherwise a written `model` replaces `build`.
    needs_model: ClassVar[bool] = False
    # Whether a runtime's artifact is a folder that holds model.SUFFIX and the side files.
    has_side_files: ClassVar[bool] = False
    # The ending of `format: native`: empty for a folder, and None if the kind has no such format.
    native_suffix: ClassVar[str | None] = None
    # Which of `shard_size`, `variant` and `quantize` its `store_native` follows. Any other is refused.
    native_keys: ClassVar[frozenset[str]] = frozenset()
    # The further distributions that its loader needs for a quantized artifact.
    quantized_libraries: ClassVar[tuple[str, ...]] = ()
    # Whether `write_native` imports the library. Otherwise its version doesn't make that artifact stale.
    native_needs_library: ClassVar[bool] = False
    # Whether its loader makes a float16 model of float16 weights, so that it also computes in that type.
    loads_stored_dtype: ClassVar[bool] = False
    # Whether its `load` ties the tensors that a file holds under one of their names only.
    load_ties_tensors: ClassVar[bool] = True
    # Whether an adapter changes its files, such as a configuration, so that `layout` is asked for every one.
    is_changed_by_adapters: ClassVar[bool] = False

    # Set for a job. Planning has only the spec and the options.
    source: KindSource

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.options: KindOptionsT = msgspec.convert(spec.kind or {"name": ""}, self.options_type)  # type: ignore[assignment]

    # These run in doit's own process, so they import neither torch nor the library.

    @classmethod
    def recognize(cls, folder: Path | None, checkpoint: Checkpoint) -> Recognized | None:
        """What `weightsmith init` should write, or None if the checkpoint is not of this kind.

        `folder` has the files beside the checkpoint, if any could be found.
        """
        return None

    def validate(self) -> None:
        """Refuse, before any work, a recipe that can't be built."""

    def file_patterns(self) -> tuple[str, ...]:
        """Globs of the files beside the weights that it reads. They are fetched, followed and released."""
        if self.spec.kind is None and self.spec.source_needs_config:
            return ("config.json",)
        return ()

    def with_adapter_files(
        self, base: dict[str, T], added: dict[str, T], adapters: Sequence[dict[str, T]]
    ) -> dict[str, T]:
        """Its files by name, given the base's, those from `kind.files`, and those beside each adapter."""
        return added | base

    def facts(self) -> dict[str, Any]:
        """What else in the checkpoint decides the model, as JSON data. A rebuild's reason shows the key."""
        return {}

    def copied_entries(self) -> Collection[str]:
        """The checkpoint's entries, besides the weights, that `write_native` keeps."""
        return ()

    # Making the model. A kind gives `build`, or else `load`.

    def arguments(self) -> dict[str, Any]:
        """The recipe's `model`, with any arguments that the kind adds from the checkpoint."""
        return dict(self.spec.model or {})

    def build(self) -> nn.Module:
        """A new model, without its weights. They are then loaded strictly."""
        from weightsmith.models.targets import instantiate

        if self.spec.model is None:
            raise WeightsmithError("this needs the model: add `model: {_target_: ...}` to the recipe")
        module: nn.Module = instantiate(self.spec.model, "model")
        return module

    def open_source(self) -> Opened | None:
        """The model as its library makes it of the checkpoint's own files, without running their code.

        It is the reference, so that our reading of them is checked too. It is asked for only if the recipe
        takes the weights as they are. None if the library has no reader for such files. If it has one and
        that fails, raise CannotOpenError.
        """
        return None

    def open_dequantized(self) -> Opened | None:
        """As `open_source`, for quantized weights. `source.fold: [scales]` must give the same values."""
        return None

    def open_base(self, merge: Merge) -> Opened | None:
        """The model that the adapters were trained on. What they replace may have any values."""
        return self.load(merge.base)

    def layout(self, stored: Mapping[str, Shape], adapters: Sequence[AdapterOutline]) -> ModelLayout | None:
        """The names, shapes and ties of that model, given the shapes of the base's tensors."""
        if self.spec.model is None and type(self).build is ModelKind.build:
            # It has only `load`, which needs the weights.
            return None
        from weightsmith.models.cpu_only import cpu_only
        from weightsmith.models.layout import layout_of
        from weightsmith.models.placement import Placement
        from weightsmith.models.seeding import seeded

        # Only its shapes are wanted, so a large model gets no weights.
        placement = Placement(is_streamed=sum(map(math.prod, stored.values())) > _MOST_BUILT_WHOLE)
        seed = placement.seed_for(self.spec.seed)
        with seeded(seed), cpu_only(), placement.loading(seed):
            return layout_of(self.build() if self.makes_model else ModelKind.build(self), stored)

    def load(self, weights: Weights) -> Opened | None:
        """A new model with these weights, for a library that renames or merges tensors as it loads."""
        return None

    # Running the model.

    def signature(self, module: nn.Module) -> GraphSpec | dict[str, GraphSpec]:
        """The model's call, or its graphs by name. Inputs that `batches` makes have `data=FROM_KIND`."""
        raise NoSignatureError(
            "the recipe needs `inputs`, such as {image: {shape: [batch, 3, 224, 224]}}, to run this model"
        )

    def validate_export(self, module: nn.Module) -> None:
        """Refuse to export the signature's graphs, if they would lack a part of the model or can't work."""

    @property
    def shares_passes(self) -> bool:
        """Whether the model's code is written for calls side by side, so that streamed ones may take turns.

        Other code may keep a value outside the call, for some inputs only, and no trial would be sure of it.
        """
        return False

    def callee(self, module: nn.Module, call: str) -> Callable[..., Any] | None:
        """For a `call` of the signature that is no method of the model: the function that it stands for."""
        return None

    def exported_part(self, module: nn.Module, call: str | None) -> nn.Module:
        """What an exporter is given for a graph with this `call`. It must hold all that the call uses."""
        return module

    def batches(self, module: Callable[[], nn.Module], graph: ModelSpec) -> Batches:
        """The samples for one graph. Don't keep what `module()` gives: a large model may be unloaded."""
        raise WeightsmithError(f"kind {self.options.name} has no preprocessing for `samples`")

    def class_names(self, module: nn.Module) -> Mapping[str, int]:
        """Each class's index, for a column of `labels` that holds names."""
        return {}

    # Writing what the ecosystem opens.

    def metadata(self, module: Callable[[], nn.Module], graph: ModelSpec) -> dict[str, str]:
        """Entries for an ONNX file's metadata, which a consumer reads. The recipe's own entries win."""
        return {}

    def write_side_files(self, folder: Path) -> None:
        """Put what a consumer needs beside a runtime's files."""
        copy_files(self.source.files, folder)
        convert_card(folder, self.spec)

    def left_out_of_exports(self) -> list[str]:
        """A sentence on each part of the model that its graphs lack, with the remedy."""
        return []

    def native_weights(self, weights: Weights) -> Weights:
        """The tensors that `write_native` gets, and that `read_native` has to give back."""
        return weights

    def write_native(self, weights: Weights, path: Path, threads: int | None) -> None:
        """Write the file or folder for the ecosystem's own loader. The weights are already cast."""
        raise NotImplementedError

    def store_native(
        self, weights: Weights, path: Path, threads: int | None, storage: NativeStorage
    ) -> dict[str, Any]:
        """In place of `write_native`, for a kind with `native_keys`. Returns details for the manifest."""
        self.write_native(weights, path, threads)
        return {}

    def dtype_if_quantized(self, path: Path) -> str | None:
        """The dtype that the loader runs a quantized native artifact in. None if it is not quantized."""
        return None

    def read_native(self, path: Path) -> Weights:
        """The weights in what `write_native` wrote, read without running its code."""
        from weightsmith.checkpoints.find import find_weights
        from weightsmith.checkpoints.open import open_checkpoint

        return find_weights(open_checkpoint(path), None)[1]

    def reopen(self, path: Path) -> Opened:
        """Open a native artifact with the ecosystem's loader, as a float32 model that fits the signature."""
        raise NotImplementedError

    def reopen_as_stored(self, path: Path) -> Opened:
        """As `reopen`, but in the type of the stored weights, where `loads_stored_dtype` is set."""
        raise NotImplementedError

    # For the methods above.

    @property
    def makes_model(self) -> bool:
        """Whether the kind makes the model. Otherwise the recipe's `model` does, without it."""
        return self.needs_model or self.spec.model is None

    @cached_property
    def folder(self) -> Path:
        """A folder with the kind's files and no others, so that its library reads no untracked file."""
        folder = self.scratch_folder()
        copy_files(self.source.files, folder)
        return folder

    def scratch_folder(self) -> Path:
        """The path for a new folder, which is removed with this object."""
        scratch = tempfile.mkdtemp(prefix="weightsmith-")
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        return Path(scratch, "model")

    def require_libraries(self) -> None:
        """Raise, with the install command, if any of `libraries` is missing."""
        if absent := [name for name in self.libraries if library_version(name) is None]:
            raise WeightsmithError(
                f"kind {self.options.name} needs {' and '.join(absent)}, which this Python doesn't have. "
                f"Run: pip install {' '.join(absent)}"
            )


@contextmanager
def library_errors(library: str, doing: str, folder: Path) -> Iterator[None]:
    """Turn a library's exceptions into a message, without the path of the kind's temporary folder."""
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        text = " ".join(str(error).replace(str(folder), "the model's folder").split())
        raise WeightsmithError(f"{library} failed {doing}: {type(error).__name__}: {text[:600]}") from error


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """Copy each file into `folder`, under the name that it has in `files`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        copy_file(file, folder / name)
