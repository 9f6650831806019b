"""A decoder's inputs: a prompt with an empty cache, and then each token that the source model chose."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from weightsmith.models.batches import Batches, Shapes
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.transformers import generation
from weightsmith.models.kinds.transformers.preprocessing import Encoded, Texts, first_id, fitted
from weightsmith.models.outputs import flatten

PAST = "past_key_values"
# Room for the tokens that a check generates.
_GENERATED = 4


def batches_for(call: str | None, module: Callable[[], Any], encoded: Encoded) -> Batches:
    if call == generation.DECODE_WITH_ENCODER:
        return Translations(module, encoded)
    if call == generation.DECODE and isinstance(encoded, Texts):
        return Prompts(module, encoded)
    if call == generation.ENCODE and not isinstance(encoded, Texts):
        encoded.most = Translations.most
    return encoded


class Prompts(Batches):
    """Padded on the left, so that every row goes on from its last token."""

    def __init__(self, module: Callable[[], Any], texts: Texts) -> None:
        self._module, self._texts = module, texts
        self.count, self.is_real, self.most = texts.count, texts.is_real, texts.most
        texts.pads_left, texts.longest = True, max(texts.longest - _GENERATED, 1)

    def shapes(self, rows: Sequence[int]) -> Shapes:
        return {"input_ids": self._texts.shapes(rows)["input_ids"]}

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        past = shapes.get(f"{PAST}.0.key", (0, 0, 0))[2]
        total = past + shapes["input_ids"][1]
        text = self._texts.make(rows, {"input_ids": (len(rows), total)})
        ids, mask = text["input_ids"], text["attention_mask"]
        if past:
            # One row is repeated to the full length, to reach past a sliding window.
            tokens = ids[0, mask[0].bool()]
            ids[0], mask[0] = tokens.repeat(total)[:total], 1
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        made = {"input_ids": ids[:, past:], "attention_mask": mask, "position_ids": positions[:, past:]}
        if past:
            earlier = {"attention_mask": mask[:, :past], "position_ids": positions[:, :past]}
            given = {name: tensor for name, tensor in earlier.items() if name in shapes}
            result = generation.decode(self._module(), ids[:, :past], **given, past_key_values=[])
            made |= flatten(result["present"], PAST)
        return _with_placeholders(made, shapes)

    def following(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        if "logits" not in outputs:
            return {}
        token = _next_token(outputs)
        mask = inputs.get("attention_mask", token)
        made = {"input_ids": token, "attention_mask": torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)}
        return made | {"position_ids": inputs.get("position_ids", token)[:, -1:] + 1}

    def compared(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """A token of padding may attend to nothing, so its results are arbitrary and never read."""
        if (mask := inputs.get("attention_mask")) is None or mask.all():
            return outputs
        # Each is replaced by the row's last token. Zeros would count as agreement.
        return {
            name: _without_padding(output, mask, 2 if name.startswith("present.") else 1)
            for name, output in outputs.items()
        }


class Translations(Batches):
    """For the decoder of a seq2seq model, on the states that the source's encoder gives for the samples."""

    most: int | None = 16

    def __init__(self, module: Callable[[], Any], encoded: Encoded) -> None:
        self._module, self._encoded = module, encoded
        self.count, self.is_real = encoded.count, encoded.is_real
        self.most = encoded.most if isinstance(encoded, Texts) else self.most
        self._states = lru_cache(maxsize=16)(self._encode)

    def shapes(self, rows: Sequence[int]) -> Shapes:
        return {
            "encoder_hidden_states": tuple(self._encoder_inputs(rows, None)["encoder_hidden_states"].shape)
        }

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        made = self._encoder_inputs(rows, shapes["encoder_hidden_states"][1])
        past = shapes.get(f"{PAST}.0.decoder.key", (0, 0, 0))[2]
        ids = self._tokens(rows, past + shapes["input_ids"][1])
        # Use a cache only if it was made from these encoder states. Any other is treated as a placeholder.
        cached = shapes.get(f"{PAST}.0.encoder.key", (0, 0, 0))[2] == made["encoder_hidden_states"].shape[1]
        if cached:
            result = generation.decode_with_encoder(self._module(), ids[:, : past or 1], **made)
            present = flatten(result["present"], PAST)
            made |= {name: each[:, :, : shapes[name][2]] for name, each in present if name in shapes}
        made |= {"input_ids": ids[:, past if cached else 0 :][:, : shapes["input_ids"][1]]}
        return _with_placeholders(made | {"use_cache_branch": torch.tensor([cached])}, shapes)

    def following(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        if "logits" not in outputs:
            return {}
        return inputs | {"input_ids": _next_token(outputs), "use_cache_branch": torch.tensor([True])}

    def _encoder_inputs(self, rows: Sequence[int], length: int | None) -> Tensors:
        if isinstance(self._encoded, Texts):
            shapes = {"input_ids": (len(rows), length)} if length else self._encoded.shapes(rows)
            text = self._encoded.make(rows, shapes)
            states = generation.encode(self._module(), **{name: text[name] for name in self._encoded.names})
            mask = text["attention_mask"]
            return {"encoder_hidden_states": states["last_hidden_state"], "encoder_attention_mask": mask}
        each = [self._states(row) for row in rows]
        shape = (length or max(map(len, each)), each[0].shape[1])
        return {"encoder_hidden_states": torch.stack([fitted(states, shape) for states in each])}

    def _encode(self, row: int) -> torch.Tensor:
        inputs = self._encoded.make([row], self._encoded.shapes([row]))
        return torch.as_tensor(generation.encode(self._module(), **inputs)["last_hidden_state"][0])

    def _tokens(self, rows: Sequence[int], length: int) -> torch.Tensor:
        """The token that starts a text, and any others after it."""
        model = self._module()
        words = model.config.get_text_config(decoder=True).vocab_size
        places = (model.config, model.generation_config, model.config.get_text_config(decoder=True))
        starts = (first_id(getattr(each, "decoder_start_token_id", None)) for each in places)
        ids = np.stack(
            [np.random.RandomState(row).randint(words, size=length, dtype=np.int64) for row in rows]
        )
        ids[:, 0] = next((start for start in starts if start is not None and start < words), 0)
        return torch.from_numpy(ids)


def _next_token(outputs: Tensors) -> torch.Tensor:
    return outputs["logits"][:, -1:].argmax(-1)


def _with_placeholders(made: Tensors, shapes: Shapes) -> Tensors:
    return {name: torch.ones(shape) for name, shape in shapes.items() if name.startswith(PAST)} | made


def _without_padding(output: torch.Tensor, mask: torch.Tensor, axis: int) -> torch.Tensor:
    if output.ndim <= axis or len(output) != len(mask) or not 0 < output.shape[axis] <= mask.shape[1]:
        return output
    shape = [len(mask), *(output.shape[axis] if n == axis else 1 for n in range(1, output.ndim))]
    is_token = mask[:, -output.shape[axis] :].bool().reshape(shape)
    return torch.where(is_token, output, output.narrow(axis, -1, 1))
