"""A decoder's inputs: a prompt with an empty cache, and then each token that the source model chose."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.models.kinds.transformers import generation
from weightsmith.models.kinds.transformers.media import BuiltInSounds, pad_or_crop, repeat_or_crop
from weightsmith.models.kinds.transformers.preprocessing import EncodedBatches, TextBatches, first_id
from weightsmith.models.outputs import flatten

PAST = "past_key_values"
# Room for the tokens that a check generates.
_GENERATED_TOKENS = 4
# The most images or sounds that a seq2seq model is compared on, since each one costs much.
_MOST_MEDIA_SAMPLES = 16


def batches_for(call: str | None, module: Callable[[], Any], encoded: EncodedBatches) -> Batches:
    """The batches for the graph that has this `call`."""
    if isinstance(encoded, BuiltInSounds):
        encoded.drop_unanswered_silence(module())
    if call == generation.DECODE_WITH_ENCODER:
        return Seq2SeqBatches(module, encoded)
    if call == generation.DECODE and isinstance(encoded, TextBatches):
        return DecoderBatches(module, encoded)
    if call == generation.ENCODE and not isinstance(encoded, TextBatches):
        encoded.most = _MOST_MEDIA_SAMPLES
    return encoded


class DecoderBatches(Batches):
    """Prompts for a decoder-only model. They are padded on the left, so each goes on from its last token."""

    def __init__(self, module: Callable[[], Any], texts: TextBatches) -> None:
        self._module = module
        self._texts = texts
        self.count = texts.count
        self.is_real = texts.is_real
        self.most = texts.most
        texts.pads_left = True
        texts.longest = max(texts.longest - _GENERATED_TOKENS, 1)

    def shapes(self, rows: Sequence[int]) -> Shapes:
        return {"input_ids": self._texts.shapes(rows)["input_ids"]}

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        return self._make(rows, shapes, is_filled=False)

    def make_filled(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        return self._make(rows, shapes, is_filled=True)

    def _make(self, rows: Sequence[int], shapes: Shapes, is_filled: bool) -> Tensors:
        """The texts' last tokens. Where the shapes have a past, the model makes it from the earlier ones."""
        past = _cache_length(shapes, "0.key")
        total = past + shapes["input_ids"][1]
        text = self._texts.make(rows, {"input_ids": (len(rows), total)})
        ids = text["input_ids"]
        mask = text["attention_mask"]
        if past or is_filled:
            # One row is repeated to the full length, to reach past a sliding window.
            tokens = ids[0, mask[0].bool()]
            ids[0] = tokens.repeat(total)[:total]
            mask[0] = 1
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": ids[:, past:], "attention_mask": mask, "position_ids": positions[:, past:]}
        if past:
            earlier = {"attention_mask": mask[:, :past], "position_ids": positions[:, :past]}
            arguments = {name: tensor for name, tensor in earlier.items() if name in shapes}
            result = generation.decode(self._module(), ids[:, :past], **arguments, past_key_values=[])
            inputs.update(flatten(result["present"], PAST))
        return _with_placeholder_cache(inputs, shapes)

    def following(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        if "logits" not in outputs:
            return {}
        token = _next_token(outputs)
        # A graph that lacks one of these inputs ignores it, so any tensor of integers can stand in.
        mask = inputs.get("attention_mask", token)
        positions = inputs.get("position_ids", token)
        return {
            "input_ids": token,
            "attention_mask": torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1),
            "position_ids": positions[:, -1:] + 1,
        }

    def compared(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The outputs without those for padding, which attends to nothing: they are arbitrary, and unused."""
        mask = inputs.get("attention_mask")
        if mask is None or mask.all():
            return outputs
        compared = {}
        for name, output in outputs.items():
            token_axis = 2 if name.startswith("present.") else 1
            compared[name] = _without_padding(output, mask, token_axis)
        return compared

    def token_logits(self, inputs: Tensors, outputs: Tensors) -> torch.Tensor | None:
        logits, mask = outputs.get("logits"), inputs.get("attention_mask")
        if logits is None or logits.ndim != 3:
            return None
        if mask is None:
            return logits.flatten(0, 1)
        return logits[mask[:, -logits.shape[1] :].bool()]


class Seq2SeqBatches(Batches):
    """For the decoder of a seq2seq model, on the states that the source's encoder gives for the samples."""

    def __init__(self, module: Callable[[], Any], encoded: EncodedBatches) -> None:
        self._module = module
        self._encoded = encoded
        self.count = encoded.count
        self.is_real = encoded.is_real
        self.is_synthetic = encoded.is_synthetic
        self.most = encoded.most if isinstance(encoded, TextBatches) else _MOST_MEDIA_SAMPLES
        self._cached_states = lru_cache(maxsize=_MOST_MEDIA_SAMPLES)(self._states_of_one)

    def shapes(self, rows: Sequence[int]) -> Shapes:
        states = self._encoder_outputs(rows, None)["encoder_hidden_states"]
        return {"encoder_hidden_states": tuple(states.shape)}

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        inputs = self._encoder_outputs(rows, shapes["encoder_hidden_states"][1])
        past = _cache_length(shapes, "0.decoder.key")
        new = shapes["input_ids"][1]
        ids = self._decoder_tokens(rows, past + new)
        # Use a cache only if it was made from these encoder states. Any other is treated as a placeholder.
        uses_cache = _cache_length(shapes, "0.encoder.key") == inputs["encoder_hidden_states"].shape[1]
        if uses_cache:
            result = generation.decode_with_encoder(self._module(), ids[:, : max(past, 1)], **inputs)
            for name, tensor in flatten(result["present"], PAST):
                if name in shapes:
                    inputs[name] = tensor[:, :, : shapes[name][2]]
            ids = ids[:, past:]
        inputs["input_ids"] = ids[:, :new]
        inputs["use_cache_branch"] = torch.tensor([uses_cache])
        return _with_placeholder_cache(inputs, shapes)

    def following(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        if "logits" not in outputs:
            return {}
        return inputs | {"input_ids": _next_token(outputs), "use_cache_branch": torch.tensor([True])}

    def _encoder_outputs(self, rows: Sequence[int], length: int | None) -> Tensors:
        """The encoder's states, and for texts their mask. Without `length`, as long as the longest sample."""
        if isinstance(self._encoded, TextBatches):
            shapes = {"input_ids": (len(rows), length)} if length else self._encoded.shapes(rows)
            text = self._encoded.make(rows, shapes)
            result = generation.encode(self._module(), **{name: text[name] for name in self._encoded.names})
            return {
                "encoder_hidden_states": result["last_hidden_state"],
                "encoder_attention_mask": text["attention_mask"],
            }
        by_row = [self._cached_states(row) for row in rows]
        shape = (length or max(map(len, by_row)), by_row[0].shape[1])
        fit = repeat_or_crop if self.is_synthetic else pad_or_crop
        return {"encoder_hidden_states": torch.stack([fit(states, shape) for states in by_row])}

    def _states_of_one(self, row: int) -> torch.Tensor:
        inputs = self._encoded.make([row], self._encoded.shapes([row]))
        return torch.as_tensor(generation.encode(self._module(), **inputs)["last_hidden_state"][0])

    def _decoder_tokens(self, rows: Sequence[int], length: int) -> torch.Tensor:
        """For each row, the token that starts a text, and random ones after it."""
        model = self._module()
        vocab_size = model.config.get_text_config(decoder=True).vocab_size
        ids = np.stack(
            [np.random.RandomState(row).randint(vocab_size, size=length, dtype=np.int64) for row in rows]
        )
        ids[:, 0] = _start_token(model, vocab_size)
        return torch.from_numpy(ids)


def _start_token(model: Any, vocab_size: int) -> int:
    for config in (model.config, model.generation_config, model.config.get_text_config(decoder=True)):
        token = first_id(getattr(config, "decoder_start_token_id", None))
        if token is not None and token < vocab_size:
            return token
    return 0


def _next_token(outputs: Tensors) -> torch.Tensor:
    return outputs["logits"][:, -1:].argmax(-1)


def _cache_length(shapes: Shapes, path: str) -> int:
    """How many positions the cache's tensor at `path` has: 0 if the graph takes no cache."""
    shape = shapes.get(f"{PAST}.{path}")
    if shape is None:
        return 0
    return shape[2]


def _with_placeholder_cache(inputs: Tensors, shapes: Shapes) -> Tensors:
    """The inputs, with ones for each tensor of the cache that they lack."""
    return {name: torch.ones(shape) for name, shape in shapes.items() if name.startswith(PAST)} | inputs


def _without_padding(output: torch.Tensor, mask: torch.Tensor, axis: int) -> torch.Tensor:
    """Replace the values for padding with those of the row's last token. Zeros would count as agreement."""
    if output.ndim <= axis or len(output) != len(mask):
        return output
    length = output.shape[axis]
    if not 0 < length <= mask.shape[1]:
        return output
    shape = [1] * output.ndim
    shape[0] = len(mask)
    shape[axis] = length
    is_token = mask[:, -length:].bool().reshape(shape)
    return torch.where(is_token, output, output.narrow(axis, -1, 1))
