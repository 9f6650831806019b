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
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors, shape_at
from weightsmith.models.kinds.base import Batches, NoSignatureError, Shapes
from weightsmith.models.kinds.samples import read_sound, read_texts, sample_files
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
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
# How many samples of noise stand in for images or sounds.
_NOISE_SAMPLES = 64


class EncodedBatches(Batches):
    """What the model, or its encoder, takes."""

    @abstractmethod
    def inputs(self) -> dict[str, Input]:
        """The inputs that these batches are for."""

    @abstractmethod
    def dims(self) -> dict[str, DimSpec]:
        """The sizes to check each named axis at."""


def encoded_samples(
    module: Any, loader: PretrainedLoader, samples: SampleFiles | None, root: Path
) -> EncodedBatches:
    """The batches for what the model takes: texts, images or sounds."""
    name = getattr(module, "main_input_name", None)
    if name == "input_ids":
        return TextBatches(module, loader.tokenizer, read_texts(samples, root))
    if name == "pixel_values":
        files = sample_files(samples, "images", root)
        return _image_batches(module.config, loader.image_processor, files, root)
    if name in ("input_values", "input_features"):
        files = sample_files(samples, "audio", root)
        return _sound_batches(name, module.config, loader.feature_extractor, files, root)
    raise NoSignatureError(
        f"{type(module).__name__} takes {name}, which is no text, image or sound. "
        "Write `inputs` and `outputs` in the recipe."
    )


class TextBatches(EncodedBatches):
    """The user's texts or else our sentences, tokenized. Without a tokenizer, the tokens are random."""

    def __init__(self, module: Any, tokenizer: Any, texts: list[tuple[str, ...]]) -> None:
        if texts and tokenizer is None:
            raise _missing_processor("tokenizer")
        config = module.config.get_text_config()
        self._tokenizer = tokenizer
        self._vocab_size = config.vocab_size
        self._end_token = first_id(getattr(config, "eos_token_id", None))
        self._pad_token = self._choose_pad_token(config)
        # The inputs that the model takes.
        self.names = _text_input_names(module, config)
        # The most tokens in a text.
        self.longest = _longest_text(config, tokenizer)
        self.pads_left = getattr(tokenizer, "padding_side", "right") == "left"
        self._texts = texts or _sentences(in_pairs="token_type_ids" in self.names)
        self.count = len(self._texts)
        self.is_real = tokenizer is not None
        if module.get_output_embeddings() is not None:
            # Each token has a score for every word of the vocabulary, so the outputs are large.
            self.most = 64
            self.longest = min(self.longest, 64)

    def inputs(self) -> dict[str, Input]:
        return {name: Input((BATCH, SEQUENCE), "int64", data=FROM_KIND) for name in self.names}

    def dims(self) -> dict[str, DimSpec]:
        return {BATCH: BATCH_SIZES, SEQUENCE: self.checked_lengths()}

    def checked_lengths(self) -> tuple[int, ...]:
        """The numbers of tokens to check at, the example's first."""
        return tuple(min(length, self.longest) for length in (16, 5, 61))

    def shapes(self, rows: Sequence[int]) -> Shapes:
        length = max(len(self._tokenize(row, self.longest)[0]) for row in rows)
        return dict.fromkeys(self.names, (len(rows), length))

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        # A recipe's own inputs may be only some of these.
        wanted = [name for name in (*self.names, "token_type_ids") if name in shapes]
        length = shapes[wanted[0]][-1]
        ids = torch.full((len(rows), length), self._pad_token)
        mask = torch.zeros_like(ids)
        types = torch.zeros_like(ids)
        for index, row in enumerate(rows):
            tokens, token_types = self._tokenize(row, length)
            start = length - len(tokens) if self.pads_left else 0
            span = slice(start, start + len(tokens))
            ids[index, span] = torch.tensor(tokens)
            types[index, span] = torch.tensor(token_types)
            mask[index, span] = 1
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}

    def _choose_pad_token(self, config: Any) -> int:
        candidates = (
            getattr(config, "pad_token_id", None),
            getattr(self._tokenizer, "pad_token_id", None),
            self._end_token,
        )
        for token in candidates:
            if isinstance(token, int) and 0 <= token < self._vocab_size:
                return token
        return 0

    def _tokenize(self, row: int, max_length: int) -> tuple[list[int], list[int]]:
        """One sample's token ids, and their type ids."""
        if self._tokenizer is None:
            return self._random_tokens(row, max_length)
        encoding = self._tokenizer(*self._texts[row], truncation=True, max_length=max_length)
        ids = encoding["input_ids"][:max_length] or [self._pad_token]
        if max(ids) >= self._vocab_size:
            raise WeightsmithError(
                f"the tokenizer gives the token {max(ids)}, and the model knows {self._vocab_size} tokens. "
                "They don't belong together."
            )
        types = encoding.get("token_type_ids") or [0] * len(ids)
        return ids, types[: len(ids)]

    def _random_tokens(self, row: int, max_length: int) -> tuple[list[int], list[int]]:
        """Ordinary tokens and then the end token. The length varies by row, and odd rows are pairs."""
        special = [token for token in (self._pad_token, self._end_token) if token is not None]
        ordinary = np.setdiff1d(np.arange(self._vocab_size), special)
        length = max(min(3 + row * 7 % 17, max_length), 1)
        ids = np.random.RandomState(row).choice(ordinary, length).tolist()
        if self._end_token is not None and self._end_token < self._vocab_size:
            ids[-1] = self._end_token
        is_pair = row % 2 == 1
        return ids, [int(is_pair and position > 1) for position in range(length)]


class MediaBatches(EncodedBatches):
    """Images or sounds, through the model's processor. Without any files, the input is noise."""

    def __init__(
        self,
        name: str,
        axes: Sequence[int | str],
        sizes: dict[str, tuple[int, ...]],
        files: list[str],
        process: Callable[[str], torch.Tensor],
    ) -> None:
        """`axes` are one sample's, `sizes` those to check its named axes at, and `process` reads a file."""
        self._name = name
        self._axes = axes
        self._sizes = sizes
        self.files = files
        self.count = len(files) or _NOISE_SAMPLES
        self.is_real = bool(files)
        self._sample = lru_cache(maxsize=8)(lambda row: process(files[row]))

    def inputs(self) -> dict[str, Input]:
        return {self._name: Input((BATCH, *self._axes), data=FROM_KIND)}

    def dims(self) -> dict[str, DimSpec]:
        return {BATCH: BATCH_SIZES, **self._sizes}

    def shapes(self, rows: Sequence[int]) -> Shapes:
        if not self.is_real:
            example = {axis: sizes[0] for axis, sizes in self._sizes.items()}
            return {self._name: shape_at(self.inputs()[self._name], example | {BATCH: len(rows)})}
        sizes_by_axis = zip(*(self._sample(row).shape for row in rows), strict=True)
        return {self._name: (len(rows), *map(max, sizes_by_axis))}

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        shape = shapes[self._name][1:]
        if self.is_real:
            return {self._name: torch.stack([pad_or_crop(self._sample(row), shape) for row in rows])}
        noise = [np.random.RandomState(row).normal(size=shape) for row in rows]
        return {self._name: torch.from_numpy(np.stack(noise)).float()}


def pad_or_crop(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Crop each axis or pad it with zeros at its end, as the library's processors pad a batch."""
    # torch takes the margins before and after each axis, from the last axis to the first.
    margins = []
    for size, wanted in zip(reversed(tensor.shape), reversed(shape), strict=True):
        margins += [0, wanted - size]
    return torch.nn.functional.pad(tensor, margins)


def first_id(ids: Any) -> int | None:
    """A token id from a configuration, which may have none, or list several."""
    if isinstance(ids, list | tuple) and ids:
        ids = ids[0]
    if isinstance(ids, int):
        return ids
    return None


def _text_input_names(module: Any, config: Any) -> list[str]:
    parameters = inspect.signature(module.forward).parameters
    names = ["input_ids"]
    if "attention_mask" in parameters:
        names.append("attention_mask")
    has_types = getattr(config, "type_vocab_size", 0) > 1
    if "token_type_ids" in parameters and has_types and not module.can_generate():
        names.append("token_type_ids")
    return names


def _longest_text(config: Any, tokenizer: Any) -> int:
    longest = min(_MOST_TOKENS, getattr(tokenizer, "model_max_length", _MOST_TOKENS))
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions > 0:
        # Some models keep two positions for padding.
        longest = min(longest, positions - 2)
    return int(longest)


@cache
def _sentences(in_pairs: bool) -> list[tuple[str, ...]]:
    """Our own sentences as samples. For a model that takes pairs of texts, every fourth is a pair."""
    samples: list[tuple[str, ...]] = []
    for index, text in enumerate(SENTENCES):
        if in_pairs and index % 4 == 3:
            samples.append((text, SENTENCES[index - 3]))
        else:
            samples.append((text,))
    return samples


def _image_batches(config: Any, processor: Any, files: list[str], root: Path) -> MediaBatches:
    """The height and width are dynamic if the processor gives a wide and a tall image different shapes."""
    if processor is None and files:
        raise _missing_processor("image processor")

    def process(image: Any) -> torch.Tensor:
        return torch.as_tensor(processor(images=image, return_tensors="pt")["pixel_values"][0]).float()

    axes: tuple[int | str, ...]
    sizes: dict[str, tuple[int, ...]] = {}
    if processor is None:
        axes = _configured_image_shape(config)
    else:
        wide = process(np.zeros((240, 320, 3), np.uint8)).shape
        tall = process(np.zeros((320, 240, 3), np.uint8)).shape
        axes = tuple(wide)
        if wide != tall:
            axes = (wide[0], "height", "width")
            sizes = {"height": (256, 320, 192), "width": (320, 224, 256)}
    return MediaBatches("pixel_values", axes, sizes, files, lambda file: process(open_image(file, root)))


def _configured_image_shape(config: Any) -> tuple[int, ...]:
    config = getattr(config, "encoder", config)
    channels = getattr(config, "num_channels", 3)
    size = getattr(config, "image_size", None) or 224
    if isinstance(size, int):
        return channels, size, size
    return (channels, *size)


def _sound_batches(name: str, config: Any, extractor: Any, files: list[str], root: Path) -> MediaBatches:
    """An axis is dynamic if sounds of different lengths give it different sizes."""
    if extractor is None and files:
        raise _missing_processor("feature extractor")
    rate = getattr(extractor, "sampling_rate", 16_000)

    def process(sound: Any) -> torch.Tensor:
        return torch.as_tensor(extractor(sound, sampling_rate=rate, return_tensors="pt")[name][0]).float()

    def process_file(file: str) -> torch.Tensor:
        return process(read_sound(file, root, rate)[: rate * _MOST_SECONDS])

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
    axes: list[int | str] = []
    sizes: dict[str, tuple[int, ...]] = {}
    for axis_sizes in zip(*shapes, strict=True):
        if len(set(axis_sizes)) == 1:
            axes.append(axis_sizes[0])
        else:
            axes.append(SEQUENCE)
            sizes.setdefault(SEQUENCE, axis_sizes)
    batches = MediaBatches(name, axes, sizes, files, process_file)
    batches.most = 64
    return batches


def _missing_processor(part: str) -> WeightsmithError:
    return WeightsmithError(
        f"samples: they need the model's {part}, and none came with the checkpoint. "
        "Name a folder or URL that has it: `kind: {name: transformers, files: FOLDER}`."
    )
