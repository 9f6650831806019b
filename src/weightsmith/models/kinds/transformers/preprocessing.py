"""Samples as a model's first inputs, through its own tokenizer or processor."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.batches import Batches, Shapes
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.models.kinds.samples import read_sound, read_texts, sample_files
from weightsmith.models.kinds.transformers.loading import Loader
from weightsmith.models.kinds.transformers.sentences import SENTENCES
from weightsmith.schema.dims import DimSpec
from weightsmith.schema.kind import FROM_KIND, SampleFiles
from weightsmith.schema.model import Input

# transformers.js finds the batch axis by this name.
BATCH = "batch_size"
SEQUENCE = "sequence_length"
# Each dimension is checked at three sizes, the example first.
BATCH_SIZES = (2, 1, 3)
_MOST_TOKENS = 512
_MOST_SECONDS = 30
_MADE_UP = 64


class Encoded(Batches):
    """What the model, or its encoder, takes."""

    @abstractmethod
    def inputs(self) -> dict[str, Input]: ...

    @abstractmethod
    def dims(self) -> dict[str, DimSpec]: ...


def encoded_samples(module: Any, loader: Loader, samples: SampleFiles | None, root: Path) -> Encoded:
    name = getattr(module, "main_input_name", None)
    if name == "input_ids":
        return Texts(module, loader.tokenizer, read_texts(samples, root))
    if name == "pixel_values":
        return _pictures(module.config, loader.image_processor, sample_files(samples, "images", root), root)
    if name in ("input_values", "input_features"):
        return _sounds(
            name, module.config, loader.feature_extractor, sample_files(samples, "audio", root), root
        )
    raise NoSignatureError(
        f"{type(module).__name__} takes {name}, which is no text, image or sound. "
        "Write `inputs` and `outputs` in the recipe."
    )


class Texts(Encoded):
    def __init__(self, module: Any, tokenizer: Any, texts: list[tuple[str, ...]]) -> None:
        if texts and tokenizer is None:
            raise _nothing_to_process_with("tokenizer")
        config, parameters = module.config.get_text_config(), inspect.signature(module.forward).parameters
        self._tokenizer, self._words = tokenizer, config.vocab_size
        self._end = first_id(getattr(config, "eos_token_id", None))
        pads = (getattr(config, "pad_token_id", None), getattr(tokenizer, "pad_token_id", None), self._end, 0)
        self._pad = next(pad for pad in pads if isinstance(pad, int) and 0 <= pad < self._words)
        self.names = ["input_ids", *({"attention_mask"} & parameters.keys())]
        has_types = getattr(config, "type_vocab_size", 0) > 1
        if "token_type_ids" in parameters and has_types and not module.can_generate():
            self.names.append("token_type_ids")
        # Some models keep two positions for padding.
        positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or _MOST_TOKENS + 2
        self.longest = int(
            min(_MOST_TOKENS, positions - 2, getattr(tokenizer, "model_max_length", positions))
        )
        self.pads_left = getattr(tokenizer, "padding_side", "right") == "left"
        self._texts = texts or _sentences(in_pairs="token_type_ids" in self.names)
        self.count, self.is_real = len(self._texts), tokenizer is not None
        if module.get_output_embeddings() is not None:
            # Each token has a score for every word of the vocabulary, so the outputs are large.
            self.most, self.longest = 64, min(self.longest, 64)

    def inputs(self) -> dict[str, Input]:
        return {name: Input((BATCH, SEQUENCE), "int64", data=FROM_KIND) for name in self.names}

    def dims(self) -> dict[str, DimSpec]:
        return {BATCH: BATCH_SIZES, SEQUENCE: tuple(min(size, self.longest) for size in (16, 5, 61))}

    def shapes(self, rows: Sequence[int]) -> Shapes:
        length = max(len(self._encode(row, self.longest)[0]) for row in rows)
        return dict.fromkeys(self.names, (len(rows), length))

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        length = next(shapes[name] for name in (*self.names, "token_type_ids") if name in shapes)[-1]
        ids = torch.full((len(rows), length), self._pad)
        mask, types = torch.zeros_like(ids), torch.zeros_like(ids)
        for place, row in enumerate(rows):
            tokens, segments = self._encode(row, length)
            span = slice(length - len(tokens), None) if self.pads_left else slice(len(tokens))
            ids[place, span], types[place, span] = torch.tensor(tokens), torch.tensor(segments)
            mask[place, span] = 1
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}

    def _encode(self, row: int, most: int) -> tuple[list[int], list[int]]:
        if self._tokenizer is None:
            random = np.random.RandomState(row)
            words = np.setdiff1d(np.arange(self._words), [self._pad, -1 if self._end is None else self._end])
            ids = random.choice(words, max(min(3 + row * 7 % 17, most), 1)).tolist()
            ids[-1] = self._end if self._end is not None and self._end < self._words else ids[-1]
            return ids, [int(row % 2 and place > 1) for place in range(len(ids))]
        found = self._tokenizer(*self._texts[row], truncation=True, max_length=most)
        ids = found["input_ids"][:most] or [self._pad]
        if max(ids) >= self._words:
            raise WeightsmithError(
                f"the tokenizer gives the token {max(ids)}, and the model knows {self._words} tokens. "
                "They don't belong together."
            )
        return ids, (found.get("token_type_ids") or [0] * len(ids))[: len(ids)]


class Signals(Encoded):
    """Pictures or sounds. An axis is dynamic if the processor gives two unlike ones different sizes."""

    def __init__(
        self,
        name: str,
        axes: Sequence[int | str],
        sizes: dict[str, DimSpec],
        files: list[str],
        process: Callable[[str], torch.Tensor],
    ) -> None:
        self._name, self._axes, self._sizes = name, (BATCH, *axes), sizes
        self.files, self.count, self.is_real = files, len(files) or _MADE_UP, bool(files)
        self._sample = lru_cache(maxsize=8)(lambda row: process(files[row]))

    def inputs(self) -> dict[str, Input]:
        return {self._name: Input(self._axes, data=FROM_KIND)}

    def dims(self) -> dict[str, DimSpec]:
        return {BATCH: BATCH_SIZES} | self._sizes

    def shapes(self, rows: Sequence[int]) -> Shapes:
        if self.is_real:
            each = zip(*(self._sample(row).shape for row in rows), strict=True)
            return {self._name: (len(rows), *map(max, each))}
        example = {axis: sizes[0] for axis, sizes in self._sizes.items() if isinstance(sizes, tuple)}
        return {self._name: (len(rows), *(example[a] if isinstance(a, str) else a for a in self._axes[1:]))}

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        shape = shapes[self._name][1:]
        if self.is_real:
            return {self._name: torch.stack([fitted(self._sample(row), shape) for row in rows])}
        noise = [np.random.RandomState(row).normal(size=shape) for row in rows]
        return {self._name: torch.from_numpy(np.stack(noise)).float()}


def fitted(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cropped or padded with zeros at its end, as the library's processors pad a batch."""
    margins = [margin for own, size in zip(tensor.shape, shape, strict=True) for margin in (size - own, 0)]
    return torch.nn.functional.pad(tensor, margins[::-1])


def first_id(ids: Any) -> int | None:
    """A configuration may list several tokens that end a text."""
    found = ids[0] if isinstance(ids, list | tuple) and ids else ids
    return found if isinstance(found, int) else None


def _pictures(config: Any, processor: Any, files: list[str], root: Path) -> Signals:
    if processor is None and files:
        raise _nothing_to_process_with("image processor")

    def process(image: Any) -> torch.Tensor:
        return torch.as_tensor(processor(images=image, return_tensors="pt")["pixel_values"][0]).float()

    config = getattr(config, "encoder", config)
    side = getattr(config, "image_size", None) or 224
    shape = other = (getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    if processor is not None:
        blanks = (np.zeros((*size, 3), np.uint8) for size in ((240, 320), (320, 240)))
        shape, other = (tuple(process(blank).shape) for blank in blanks)
    sizes: dict[str, DimSpec] = (
        {} if shape == other else {"height": (256, 320, 192), "width": (320, 224, 256)}
    )
    axes = (shape[0], "height", "width") if sizes else shape
    return Signals("pixel_values", axes, sizes, files, lambda file: process(open_image(file, root)))


def _sounds(name: str, config: Any, extractor: Any, files: list[str], root: Path) -> Signals:
    if extractor is None and files:
        raise _nothing_to_process_with("feature extractor")
    rate = getattr(extractor, "sampling_rate", 16_000)

    def process(sound: Any) -> torch.Tensor:
        return torch.as_tensor(extractor(sound, sampling_rate=rate, return_tensors="pt")[name][0]).float()

    lengths = (rate, rate // 2, rate * 3 // 2)
    if extractor is not None:
        shapes = [tuple(process(np.sin(np.arange(length, dtype=np.float32))).shape) for length in lengths]
    elif name == "input_values":
        shapes = [(length,) for length in lengths]
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shapes = [(config.num_mel_bins, 2 * config.max_source_positions)]
    else:
        raise NoSignatureError(
            "the shape of its input is not known without its feature extractor. Name a folder or URL that "
            "has one under kind.files, or write `inputs` and `outputs` in the recipe."
        )
    by_axis = list(zip(*shapes, strict=True))
    axes: list[int | str] = [SEQUENCE if len(set(each)) > 1 else each[0] for each in by_axis]
    sizes: dict[str, DimSpec] = {SEQUENCE: by_axis[axes.index(SEQUENCE)]} if SEQUENCE in axes else {}
    signals = Signals(
        name, axes, sizes, files, lambda file: process(read_sound(file, root, rate)[: rate * _MOST_SECONDS])
    )
    signals.most = 64
    return signals


@cache
def _sentences(in_pairs: bool) -> list[tuple[str, ...]]:
    """Where a model tells two texts apart, some samples have two."""
    return [
        (text, SENTENCES[index - 3]) if in_pairs and index % 4 == 3 else (text,)
        for index, text in enumerate(SENTENCES)
    ]


def _nothing_to_process_with(part: str) -> WeightsmithError:
    return WeightsmithError(
        f"samples: they need the model's {part}, and none came with the checkpoint. "
        "Name a folder or URL that has it: `kind: {name: transformers, files: FOLDER}`."
    )
