"""The `source` key: what the model's weights are."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from weightsmith.schema.base import FilePath, Options, doc


class Rename(Options, frozen=True):
    """One rule of `source.rename`."""

    pattern: Annotated[str, doc("A regular expression, searched for in each name.")]
    to: Annotated[str, doc("Its replacement; \\1 is the first group.")]

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern).sub(self.to, "")
        except (re.error, IndexError) as error:
            raise ValueError(
                f"'{self.pattern}' to '{self.to}' is not a valid substitution: {error}"
            ) from None


class Mask(Options, frozen=True):
    """`source.mask`: a hard mask of zeros and ones, or the soft masks of continuous sparsification."""

    path: Annotated[FilePath | None, doc("A file of 0/1 tensors.")] = None
    key: Annotated[str | None, doc("Where the masks are in the checkpoint, or in `path`.")] = None
    soft: Annotated[str | None, doc("The name of each layer's soft mask, such as mask_weight.")] = None
    initial_value: Annotated[float | None, doc("The value that the soft masks started from.")] = None

    def __post_init__(self) -> None:
        hard = self.path is not None or self.key is not None
        if hard == (self.soft is not None):
            raise ValueError("give either path or key for a hard mask, or soft for a soft one")
        if self.soft is not None and self.initial_value is None:
            raise ValueError(
                "a soft mask needs the initial_value used in training: checkpoints don't hold it"
            )
        if hard and self.initial_value is not None:
            raise ValueError("initial_value belongs to soft masks only")


class Averaged(Options, frozen=True):
    """One checkpoint of `source.average`."""

    path: Annotated[FilePath, doc("A checkpoint's path or URL, or a glob of paths.", min_length=1)]
    share: Annotated[float, doc("Its weight in the average, relative to the others.", gt=0)] = 1.0
    sha256: Annotated[str | None, doc("Pins the file, or an index with its shards.")] = None

    def __post_init__(self) -> None:
        _check_pin(self.sha256)


class Adapter(Options, frozen=True):
    """One adapter of `source.lora`."""

    path: Annotated[FilePath, doc("A PEFT adapter's folder, a LoRA file, or its URL.", min_length=1)]
    scale: Annotated[float, doc("Multiplies what the adapter adds.")] = 1.0
    transposed: Annotated[
        tuple[str, ...] | None, doc("Without a model: globs of the square weights that are [in, out].")
    ] = None


class SpectralDim(Options, frozen=True):
    """One rule of `source.spectral_dim`."""

    tensors: Annotated[str, doc("A glob of the names after folding.", min_length=1)]
    dim: Annotated[int | None, doc("The `dim` of their spectral norm; null for a vector that has none.")] = (
        None
    )


Fold = Literal["weight_norm", "spectral_norm", "scales"]


# As in model.fp16.safetensors. The libraries take a dot or a hyphen for the end of it.
Variant = Annotated[str, msgspec.Meta(pattern=r"^\w+$")]


class SourcePart(NamedTuple):
    """One of the files, folders, globs or URLs that a source names."""

    # The recipe's key, for messages.
    key: str
    role: Literal["checkpoint", "adapter", "mask"]
    path: str
    sha256: str | None = None


class Source(Options, frozen=True):
    """The checkpoint that a recipe starts from, and the steps that make the model's weights from it."""

    path: Annotated[FilePath | None, doc("A file, a folder of shards, or a URL.")] = None
    sha256: Annotated[str | None, doc("Pins the file, or an index with its shards.")] = None
    weights: Annotated[str | None, doc("Where the weights are in the file; / separates levels.")] = None
    unwrap: Annotated[bool, doc("Remove the prefixes of DataParallel, torch.compile and FSDP.")] = True
    strip_prefix: Annotated[str | None, doc("Keep the tensors under this prefix, and remove it.")] = None
    rename: Annotated[tuple[Rename, ...], doc("Substitutions on the names, in order.")] = ()
    mask: Annotated[Mask | None, doc("A pruning mask to apply.")] = None
    average: Annotated[
        tuple[FilePath | Averaged, ...], doc("Checkpoints to average, instead of `path`.")
    ] = ()
    member: Annotated[str | None, doc("The checkpoint inside a tar or zip archive.")] = None
    variant: Annotated[Variant | None, doc("Which of a folder's weights to read, such as fp16.")] = None
    lora: Annotated[tuple[FilePath | Adapter, ...], doc("Adapters or LoRA files to merge, in order.")] = ()
    fold: Annotated[tuple[Fold, ...], doc("What to turn into plain weights.")] = ()
    scale_block: Annotated[
        tuple[int, ...], doc("How many elements along each axis share a scale; -1 is the whole axis.")
    ] = ()
    spectral_dim: Annotated[
        tuple[SpectralDim, ...], doc("Spectral norm's `dim`, where the tensors don't show it.")
    ] = ()
    ties: Annotated[
        tuple[tuple[str, ...], ...], doc("Lists of names for one tensor, of which the checkpoint stores one.")
    ] = ()

    def __post_init__(self) -> None:
        _check_pin(self.sha256)
        if any(length < 1 and length != -1 for length in self.scale_block):
            raise ValueError("each length in scale_block is positive, or -1 for a whole axis")
        if self.scale_block and "scales" not in self.fold:
            raise ValueError("scale_block needs fold: [scales]")
        if self.spectral_dim and "spectral_norm" not in self.fold:
            raise ValueError("spectral_dim needs fold: [spectral_norm]")
        if any(len(set(names)) < 2 for names in self.ties):
            raise ValueError("each tie is a list of two or more names, such as [[embed.weight, head.weight]]")
        if self.path is not None and self.average:
            raise ValueError("give path or average, not both")
        if not self.path and not self.average:
            raise ValueError("it needs path, or average with a list of checkpoints")
        if self.average and self.sha256:
            raise ValueError("with average, pin each checkpoint on its own: {path: FILE, sha256: DIGEST}")

    @property
    def norm_folds(self) -> tuple[str, ...]:
        """The kinds of norm in `fold`."""
        return tuple(kind for kind in self.fold if kind != "scales")

    def checkpoints(self) -> list[Averaged]:
        """The checkpoints to average. A source with `path` has just one."""
        if self.path:
            return [Averaged(self.path, sha256=self.sha256)]
        return [Averaged(item) if isinstance(item, str) else item for item in self.average]

    def adapters(self) -> list[Adapter]:
        """The adapters of `lora`, each with its scale."""
        return [Adapter(item) if isinstance(item, str) else item for item in self.lora]

    def parts(self) -> list[SourcePart]:
        """Everything that is read, the checkpoints first."""
        key = "source.average" if self.average else "source.path"
        parts = [SourcePart(key, "checkpoint", item.path, item.sha256) for item in self.checkpoints()]
        parts += [SourcePart("source.lora", "adapter", adapter.path) for adapter in self.adapters()]
        if self.mask and self.mask.path:
            parts.append(SourcePart("source.mask.path", "mask", self.mask.path))
        return parts

    def bare(self) -> "Source":
        """This source with only its checkpoints, for code that uses them as files."""
        return Source(self.path, self.sha256, average=self.average)

    def with_paths(self, change: Callable[[str], str]) -> "Source":
        """The same source, with `change(path)` for the path of each part."""
        path = self.path and change(self.path)
        average: tuple[Averaged, ...] = ()
        if self.average:
            average = tuple(replace(item, path=change(item.path)) for item in self.checkpoints())
        lora = tuple(replace(adapter, path=change(adapter.path)) for adapter in self.adapters())
        mask = self.mask
        if mask and mask.path:
            mask = replace(mask, path=change(mask.path))
        return replace(self, path=path, average=average, lora=lora, mask=mask)


def parts_of(source: Source | Literal["model"]) -> list[SourcePart]:
    """The parts of a source. `source: model` reads no files, so it has none."""
    if isinstance(source, Source):
        return source.parts()
    return []


def _check_pin(sha256: str | None) -> None:
    if sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise ValueError(f"sha256 must be 64 hex digits, not '{sha256}'")


def is_url(path: str) -> bool:
    """Whether a path in a recipe is a URL, and not a file on this machine."""
    return "://" in path
