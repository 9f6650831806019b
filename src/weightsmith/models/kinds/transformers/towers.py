"""Models with a tower for text and one for pictures or sounds, such as CLIP, and their batches."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Shapes
from weightsmith.models.kinds.transformers.preprocessing import BATCH, EncodedBatches, TextBatches
from weightsmith.schema.dims import DimSpec
from weightsmith.schema.model import Input

# Optimum's name. The other tower's is `image_batch_size` or `audio_batch_size`.
_TEXT_BATCH = "text_batch_size"


def has_two_towers(model: Any) -> bool:
    """Whether it embeds texts, and pictures or sounds, each by itself."""
    has_other_tower = hasattr(model, "get_image_features") or hasattr(model, "get_audio_features")
    return hasattr(model, "get_text_features") and has_other_tower and not model.can_generate()


def is_embedding_or_similarity(output: str) -> bool:
    """Whether the library gives this name to a tower's projection, or to the scores of both towers."""
    return output.endswith("_embeds") or output.startswith("logits_per_")


class PairedBatches(EncodedBatches):
    """A batch of texts beside a batch of pictures or sounds. Each has its own size."""

    def __init__(self, texts: TextBatches, media: EncodedBatches, word: str, has_own_texts: bool) -> None:
        """`word` is the library's for the other medium: `image` or `audio`."""
        self._texts = texts
        self._media = media
        self._media_batch = f"{word}_batch_size"
        # The recipe's samples decide the number, and the built-in ones are repeated beside them.
        self.count = texts.count if has_own_texts else media.count
        self.is_real = texts.is_real or not media.is_synthetic
        self.is_synthetic = media.is_synthetic and not has_own_texts
        self.most = media.most

    def inputs(self) -> dict[str, Input]:
        inputs = {}
        for batches, batch_axis in ((self._texts, _TEXT_BATCH), (self._media, self._media_batch)):
            for name, spec in batches.inputs().items():
                inputs[name] = replace(spec, shape=(batch_axis, *spec.axes[1:]))
        return inputs

    def dims(self) -> dict[str, DimSpec]:
        dims = self._media.dims() | self._texts.dims()
        del dims[BATCH]
        # They differ in some cases, so that a graph which takes them for one size fails.
        return {_TEXT_BATCH: (3, 1, 2), self._media_batch: (2, 3, 1)} | dims

    def shapes(self, rows: Sequence[int]) -> Shapes:
        return {
            **self._texts.shapes(_rows_of(self._texts, rows, len(rows))),
            **self._media.shapes(_rows_of(self._media, rows, len(rows))),
        }

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        return self._make(rows, shapes, is_filled=False)

    def make_filled(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        return self._make(rows, shapes, is_filled=True)

    def _make(self, rows: Sequence[int], shapes: Shapes, is_filled: bool) -> Tensors:
        made: Tensors = {}
        for batches in (self._texts, self._media):
            # A recipe's own call may be of one tower.
            if names := [name for name in batches.inputs() if name in shapes]:
                make = batches.make_filled if is_filled else batches.make
                made |= make(_rows_of(batches, rows, shapes[names[0]][0]), shapes)
        return made


def _rows_of(batches: EncodedBatches, rows: Sequence[int], count: int) -> list[int]:
    """`count` rows of one tower's samples: `rows`, and after them those that follow."""
    return [(rows[index % len(rows)] + index // len(rows)) % batches.count for index in range(count)]
