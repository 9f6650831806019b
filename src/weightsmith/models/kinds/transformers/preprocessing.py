"""Samples as a model's first inputs: their interface, and texts through the model's own tokenizer."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.models.kinds.transformers.sentences import SENTENCES
from weightsmith.schema.dims import DimSpec
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import Input

# transformers.js finds the batch axis by this name.
BATCH = "batch_size"
SEQUENCE = "sequence_length"
# Each dimension is checked at three sizes, the example first.
BATCH_SIZES = (2, 1, 3)
_MOST_TOKENS = 512


class EncodedBatches(Batches):
    """What the model, or its encoder, takes."""

    @abstractmethod
    def inputs(self) -> dict[str, Input]:
        """The inputs that these batches are for."""

    @abstractmethod
    def dims(self) -> dict[str, DimSpec]:
        """The sizes to check each named axis at."""


class TextBatches(EncodedBatches):
    """The user's texts or else our sentences, tokenized. Without a tokenizer, the tokens are random."""

    def __init__(self, module: Any, tokenizer: Any, texts: list[tuple[str, ...]]) -> None:
        if texts and tokenizer is None:
            raise missing_processor("tokenizer")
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
        self._has_windows = "sliding_attention" in (getattr(config, "layer_types", None) or ())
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

    def make_filled(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        """The first text is repeated between its first and last tokens, which mark its start and its end."""
        inputs = self.make(rows, shapes)
        ids, is_token = inputs["input_ids"], inputs["attention_mask"][0].bool()
        tokens, length = ids[0, is_token], ids.shape[1]
        if 2 < len(tokens) < length:
            middle = tokens[1:-1].repeat(length)[: length - 2]
            ids[0] = torch.cat([tokens[:1], middle, tokens[-1:]])
            inputs["attention_mask"][0] = 1
            inputs["token_type_ids"][0] = 0
        return inputs

    def compared(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The outputs without those for padding, if a window may hold nothing else: they are arbitrary."""
        mask = inputs.get("attention_mask")
        if not self._has_windows or mask is None:
            return outputs
        compared = dict(outputs)
        for name, output in outputs.items():
            is_by_token = output.ndim == 3 or name in ("start_logits", "end_logits")
            if is_by_token and output.shape[:2] == mask.shape:
                # Each gets the values of its row's first token. Zeros would count as agreement.
                first = mask.argmax(1, keepdim=True)
                positions = torch.where(mask.bool(), torch.arange(mask.shape[1]), first)
                compared[name] = output[torch.arange(len(mask))[:, None], positions]
        return compared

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


def missing_processor(part: str) -> WeightsmithError:
    """The error for samples that the model has no tokenizer or processor for."""
    return WeightsmithError(
        f"samples: they need the model's {part}, and none came with the checkpoint. "
        "Name a folder or URL that has it: `kind: {name: transformers, files: FOLDER}`."
    )
