"""Merging adapters into a base's stored tensors. Names and shapes are checked now, and values are lazy."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from weightsmith.checkpoints.adapters import adapter_files
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding
from weightsmith.schema.source import Adapter, Source
from weightsmith.tensors.digests import tensor_digest
from weightsmith.tensors.dtypes import DType
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.arithmetic import with_dtype, working_dtype
from weightsmith.transforms.lora.adapter import USE_PEFT, LoraAdapter, OpenAdapter, TrainedTokens
from weightsmith.transforms.lora.diffusion import DiffusionLora, read_by_diffusers
from weightsmith.transforms.lora.targets import Addition, Targets, is_of_attention, model_layout
from weightsmith.transforms.lora.updates import can_add, with_addition, with_block, with_rows, with_zeros
from weightsmith.transforms.source_model import ModelLayout, Piece, SourceModel


@dataclass(frozen=True)
class Merge:
    """A base with its adapters merged in."""

    base: Weights
    layout: ModelLayout
    targets: list[Targets]
    # What the adapters have changed is in float32 at least, since 16 bits would lose part of the change.
    weights: Weights
    # The same in the base's 16-bit type, as peft's merge gives them, and that type. None for a wider base.
    rounded: Weights | None
    rounded_to: str | None
    # The stored names of the tied tensors that now differ.
    untied: list[str]

    def changes(self, file: str) -> dict[str, Any]:
        """The values that the merged model needs in one of its files, such as config.json."""
        changes = self.layout.changes.get(file, {})
        if self.untied:
            return changes | (self.layout.untying or {}).get(file, {})
        return changes

    @property
    def findings(self) -> list[Finding]:
        """What a weights file's user must know, since it doesn't bring its configuration."""
        if not self.untied:
            return []
        message = (
            f"The base ties {listing(self.untied)}, and with the adapter they differ. A loader that is given "
            "the base's config.json may keep only one. Use `format: native` with `kind: transformers`, which "
            "writes the right one, or set tie_word_embeddings to false there yourself."
        )
        return [Finding("untied-head", message)]


def merge_adapters(
    base: Weights, checkpoint: Checkpoint, source: Source, locate: Callable[[str], Path], model: SourceModel
) -> Merge:
    """Merge each of the source's adapters into the result of those before it."""
    # Tensors already stream on several threads, and BLAS's own would only spin between the small products.
    threadpool_limits(1, user_api="blas")
    adapters = [_open_adapter(locate(spec.path), spec) for spec in source.adapters()]
    if loras := [adapter for adapter in adapters if isinstance(adapter, DiffusionLora)]:
        layout = read_by_diffusers(loras, base, model)
    else:
        layout = model_layout(base, adapters, checkpoint, model)
    if not model.is_configured:
        # No configuration comes along to say that the class is another, so the base's head stays.
        layout = replace(layout, unused=[])
    targets = [Targets(adapter, layout, base) for adapter in adapters]
    ties = _ties(base, layout, {name for each in targets for name in each.parameters})

    exact = _Merger(base, layout, ties, widens=True)
    exact.apply(targets)
    if layout.changes and (names := exact.left_behind()):
        raise adapters[-1].refusal(
            f"it was trained with more tokens or labels than the base has, and lacks the new rows of "
            f"{listing(names, 3)}. Add their modules to modules_to_save, or use a base that was resized."
        )
    untied = exact.broken_tie()
    if untied and layout.untying is None:
        raise _tie_refusal(adapters[-1], untied, layout)
    weights = exact.result(bool(untied))
    if not exact.widened:
        return Merge(base, layout, targets, weights, None, None, untied)
    rounded = _Merger(base, layout, ties, widens=False)
    rounded.apply(targets)
    return Merge(base, layout, targets, weights, rounded.result(bool(untied)), exact.widened.name, untied)


def _open_adapter(path: Path, spec: Adapter) -> OpenAdapter:
    files = adapter_files(path)
    if len(files) == 1:
        return DiffusionLora(files[0], spec)
    return LoraAdapter(path, spec)


def _tie_refusal(adapter: OpenAdapter, names: list[str], layout: ModelLayout) -> WeightsmithError:
    remedy = "Train it with ensure_weight_tying, or use a model and a base in which the two are untied."
    if layout.transposed is None:
        remedy = "With `kind: transformers`, the merged model's config.json unties them."
    return adapter.refusal(
        f"it makes {names[0]!r} differ from {names[1]!r}, which the base ties to it. A model that ties them "
        f"can't answer as it did with the adapter. {remedy}"
    )


def _stored_name(layout: ModelLayout, name: str) -> str:
    """The name under which a parameter is stored whole, or would be."""
    pieces = layout.pieces.get(name)
    return pieces[0].stored if pieces else name


def _ties(base: Weights, layout: ModelLayout, changed: set[str]) -> list[list[str]]:
    """The groups of parameters that share their values, each with one that is stored in first place.

    A checkpoint may hold two different tensors for a tie, and the library then leaves them apart. That takes
    a read to tell, so it is only looked for among what an adapter changes.
    """
    groups = []
    for names in layout.ties:
        stored = [name for name in names if _stored_name(layout, name) in base]
        if not stored:
            continue
        group = [*stored, *(name for name in names if name not in stored)]
        if changed.intersection(names):
            first, *others = (base[_stored_name(layout, name)] for name in stored)
            apart = [
                name for name, other in zip(stored[1:], others, strict=True) if not _is_same(first, other)
            ]
            group = [name for name in group if name not in apart]
        groups.append(group)
    return groups


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.shape == second.shape and tensor_digest(first) == tensor_digest(second))


def _is_unquantized_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.itemsize > 1


class _Merger:
    """The stored tensors while adapters are applied. With `widens`, none that changes is kept in 16 bits."""

    def __init__(self, base: Weights, layout: ModelLayout, ties: list[list[str]], widens: bool) -> None:
        # The 16-bit type of a tensor that was widened, if any was.
        self.widened: DType | None = None
        self._base = base
        self._layout = layout
        self._ties = ties
        self._widens = widens
        self._tensors = dict(base)
        for name, stored in zip(layout.padded, self._stored_names(layout.padded), strict=True):
            if stored in base:
                self._tensors[stored] = with_zeros(base[stored], layout.shapes[name])
        # For now each tied name has a tensor of its own, also if the base's file leaves it out.
        for first, *others in map(self._stored_names, ties):
            for name in others:
                self._tensors.setdefault(name, base[first])

    def apply(self, all_targets: Sequence[Targets]) -> None:
        for targets in all_targets:
            self._load_saved(targets)
            for name, tokens in targets.tokens.items():
                # peft gives an embedding's tokens to the layers tied to it, unless they have their own.
                followers = [other for other in self._tied_to(name) if other not in targets.tokens]
                for each in (name, *followers):
                    self._replace_rows(each, tokens, targets)
            for addition in targets.additions:
                self._add(addition, targets)

    def left_behind(self) -> list[str]:
        """The base's tensors that the fine-tuned model has in another shape, and that no adapter brings."""
        return [
            stored
            for name in self._layout.pieces
            if (stored := self._layout.whole_in(self._base, name))
            and self._tensors[stored].shape != self._layout.shapes[name]
        ]

    def broken_tie(self) -> list[str]:
        """The stored names of two tensors that the base ties, and that now differ."""
        for first, *others in map(self._stored_names, self._ties):
            if all(
                self._tensors[name] is self._base.get(name, self._base[first]) for name in (first, *others)
            ):
                continue
            for name in others:
                if not _is_same(self._tensors[first], self._tensors[name]):
                    return [first, name]
        return []

    def result(self, is_untied: bool) -> Weights:
        """The merged weights. Tied names are stored as the base has them, unless the model is now untied."""
        tensors = {name: each for name, each in self._tensors.items() if name not in self._layout.unused}
        if is_untied:
            return self._base.with_tensors(tensors)
        for first, *others in map(self._stored_names, self._ties):
            for name in others:
                if name not in self._base:
                    del tensors[name]
                elif self._base[name] is self._base[first]:
                    tensors[name] = tensors[first]
        return self._base.with_tensors(tensors)

    def _stored_names(self, names: Iterable[str]) -> list[str]:
        return [_stored_name(self._layout, name) for name in names]

    def _tied_to(self, name: str) -> list[str]:
        return [other for group in self._ties if name in group for other in group if other != name]

    def _pieces(self, name: str, targets: Targets) -> list[Piece]:
        """Where a parameter that has a tensor is stored."""
        pieces = self._layout.pieces.get(name)
        if pieces == []:
            raise targets.adapter.refusal(
                f"it changes {name!r}, whose elements the library rearranges as it loads them. {USE_PEFT}"
            )
        stored = _stored_name(self._layout, name)
        if stored not in self._tensors:
            raise targets.missing_error(name)
        # A whole tensor may have been resized since the layout was made.
        if pieces is None or stored not in self._base or self._layout.whole_in(self._base, name):
            return [Piece.whole(stored, self._tensors[stored].shape)]
        return pieces

    def _dtype_after(self, stored: str, targets: Targets) -> DType:
        """The type of a stored tensor that is about to be changed."""
        tensor = self._tensors[stored]
        if not _is_unquantized_float(tensor):
            raise targets.adapter.refusal(
                f"the base's {stored!r} is quantized to {tensor.dtype}. Use the base from before "
                "quantizing, or set source.fold: [scales]."
            )
        return self._kept_in(tensor.dtype)

    def _kept_in(self, dtype: DType) -> DType:
        if self._widens and dtype.itemsize == 2:
            self.widened = dtype
            return working_dtype(dtype)
        return dtype

    def _load_saved(self, targets: Targets) -> None:
        """Put in the whole tensors that the adapter replaces or adds, such as a classifier."""
        known = [name for name in targets.saved if name in self._layout.shapes or name in self._tensors]
        for name, tensor in targets.saved.items():
            if name in self._layout.unused and name not in known:
                continue
            if name in known or name in targets.copies:
                self._replace(name, tensor, targets)
            elif not any(_is_same(tensor, targets.saved[other]) for other in known):
                # Otherwise it is the second name of a tied tensor, which the base's file leaves out too.
                raise targets.missing_error(name)
            # A module that peft hasn't copied is loaded in place, which changes it under all its names.
            if name not in targets.copies:
                for other in self._tied_to(name):
                    if other not in targets.saved:
                        stored, other_stored = self._stored_names([name, other])
                        self._tensors[other_stored] = self._tensors[stored]

    def _replace(self, name: str, tensor: Tensor, targets: Targets) -> None:
        stored = _stored_name(self._layout, name)
        if stored not in self._tensors:
            dtypes = Counter(each.dtype for each in self._base.values() if _is_unquantized_float(each))
            self._tensors[stored] = self._converted(tensor, max(dtypes, key=dtypes.__getitem__, default=None))
            return
        old = self._tensors[stored]
        pieces = self._pieces(name, targets)
        if len(pieces) > 1 or not pieces[0].is_whole(old.shape):
            for piece in pieces:
                dtype = self._dtype_after(piece.stored, targets)
                self._tensors[piece.stored] = with_block(self._tensors[piece.stored], tensor, piece, dtype)
            return
        # They may differ in precision, and in the first axis: the number of tokens or classes.
        same_axes = len(old.shape) == len(tensor.shape) and old.shape[1:] == tensor.shape[1:]
        if not same_axes or old.dtype.kind != tensor.dtype.kind:
            raise targets.adapter.refusal(f"its {name!r} is {tensor!r}, and the base's is {old!r}")
        self._tensors[stored] = self._converted(tensor, old.dtype if _is_unquantized_float(old) else None)

    def _converted(self, tensor: Tensor, dtype: DType | None) -> Tensor:
        """One of the adapter's whole tensors, in the floating type that it takes among the base's."""
        if dtype is None or tensor.dtype is dtype or not tensor.dtype.is_floating:
            return tensor
        return with_dtype(tensor, self._kept_in(dtype))

    def _replace_rows(self, name: str, tokens: TrainedTokens, targets: Targets) -> None:
        stored = self._pieces(name, targets)[0].stored
        old = self._tensors[stored]
        rows = max(old.shape[0], max(tokens.indices) + 1)
        if old.shape[1:] != tokens.rows.shape[1:] or min(tokens.indices) < 0:
            raise targets.adapter.refusal(
                f"its rows for {name!r} are {tokens.rows!r}, and the base's is {old!r}"
            )
        if rows - old.shape[0] != len({index for index in tokens.indices if index >= old.shape[0]}):
            raise targets.adapter.refusal(
                f"it lacks some of the new rows of {name!r}. Save it with save_embedding_layers=True."
            )
        self._tensors[stored] = with_rows(old, tokens, self._dtype_after(stored, targets), rows)

    def _add(self, addition: Addition, targets: Targets) -> None:
        name, layer = addition.parameter, addition.layer
        # For embeddings and MultiheadAttention, peft rounds the product before it adds it.
        rounds_first = layer.is_embedding or is_of_attention(name, self._layout.shapes)
        for piece in self._pieces(name, targets):
            old = self._tensors[piece.stored]
            dtype = self._dtype_after(piece.stored, targets)
            if not can_add(addition, piece, old):
                raise targets.adapter.refusal(
                    f"{name!r} is stored as a part of {piece.stored!r}, which we can't follow. {USE_PEFT}"
                )
            self._tensors[piece.stored] = with_addition(old, addition, piece, dtype, rounds_first)
        if layer.bias is None:
            return
        for piece in self._pieces(name.removesuffix("weight") + "bias", targets):
            dtype = self._dtype_after(piece.stored, targets)
            old = self._tensors[piece.stored]
            self._tensors[piece.stored] = with_block(old, layer.bias, piece, dtype, added=layer.scaling)
