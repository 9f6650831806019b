"""Which of the base's tensors an adapter changes, and which way round those are stored."""

import math
import re
from collections import Counter
from functools import cached_property

from weightsmith.errors import WeightsmithError, nearest
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.lora.adapter import USE_PEFT, AdaptedLayer, LoraAdapter

# What GPT-2 and its relatives call their Conv1D layers, which store [in, out] where Linear stores [out, in].
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
_LANGUAGE_MODEL = re.compile(r"CAUSAL_LM|SEQ_2_SEQ_LM|For(Causal|Masked)LM|LMHead|ForConditionalGeneration")
_TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight$"
)
_HEAD = re.compile(
    r"(^|\.)(lm_head(\.decoder)?|embed_out|proj_out|output|predictions\.decoder|vocab_projector)\.weight$"
)


class Targets:
    """Matches the names and the layers of an adapter with the tensors of a base model."""

    def __init__(self, base: Weights, adapter: LoraAdapter) -> None:
        self._base = base
        self._adapter = adapter
        self._removed_prefix, self._added_prefix = self._prefix_change()

    def base_name(self, key: str) -> str:
        """The base's name for one of the adapter's. A name that is new to the base stays as it is."""
        name = self._added_prefix + key.removeprefix(self._removed_prefix)
        if name in self._base:
            return name
        return key

    def weight_of(self, module: str) -> str:
        """The base's name for the weight of an adapted module, which must be there."""
        for leaf in ("weight", "in_proj_weight"):
            name = self.base_name(f"{module}.{leaf}")
            if name in self._base:
                return name
        raise self.missing_error(f"{module}.weight")

    def missing_error(self, name: str) -> WeightsmithError:
        """The error for a tensor that the adapter changes and the base lacks."""
        if is_head(name) and self.tied_embeddings:
            return self.tie_refusal(name, repr(self.tied_embeddings[0]))
        match = nearest(name, list(self._base)[:2000])
        hint = f" (the nearest is {match!r})" if match else ""
        return self._adapter.refusal(
            f"it changes {name!r}, and the base has no such tensor{hint}. "
            "Is it for another model? If only the names differ, set source.rename."
        )

    def tie_refusal(self, name: str, other: str) -> WeightsmithError:
        """The error for a tensor that the adapter changes and the base ties to `other`."""
        return self._adapter.refusal(
            f"it changes {name!r}, which the base ties to {other}. Merged, it would change both, and the "
            "model would not answer as it did with the adapter. Save the base with the two untied."
        )

    @cached_property
    def tied_embeddings(self) -> list[str]:
        """The token embeddings that the base ties to its output layer.

        safetensors files leave out a tied head, so a language model that is stored without a head has one.
        """
        config = self._adapter.config
        kind = config.task_type or str(config.auto_mapping.get("base_model_class"))
        if not _LANGUAGE_MODEL.search(kind):
            return []
        shapes = Counter(
            tensor.shape for name, tensor in self._base.items() if not _TOKEN_EMBEDDING.search(name)
        )
        has_head = any(_HEAD.search(name) for name in self._base)
        return [
            name
            for name, tensor in self._base.items()
            if _TOKEN_EMBEDDING.search(name) and not (has_head and shapes[tensor.shape])
        ]

    def is_transposed(self, name: str, layer: AdaptedLayer) -> bool:
        """Whether the weight is stored as [in, out]."""
        shape = self._base[name].shape
        outputs = layer.up.shape[0]
        inputs = layer.down.shape[1:]
        fits_out_in = (
            shape == (outputs, *inputs) and math.prod(layer.up.shape[2:]) == 1 and not layer.is_embedding
        )
        fits_in_out = len(shape) == 2 and shape == (*inputs, outputs)
        if fits_out_in and fits_in_out:
            return self._is_square_transposed(name)
        if not (fits_out_in or fits_in_out):
            raise self._adapter.refusal(
                f"it is for a {name!r} of {[outputs, *inputs]}, and the base's is {list(shape)}. "
                "Is it for another model?"
            )
        return fits_in_out

    def _is_square_transposed(self, name: str) -> bool:
        """Whether a square weight, whose shape can't tell, is stored as [in, out].

        peft saves one fan_in_fan_out for all layers, which is the last layer's. So it is trusted only if no
        other layer contradicts it, or the name agrees.
        """
        fan_in_fan_out = self._adapter.config.fan_in_fan_out
        conv1d, linear = self._layouts
        if any(map(_has_conv1d_name, conv1d)):
            return _has_conv1d_name(name)
        if fan_in_fan_out and (not linear or _has_conv1d_name(name)):
            return True
        if not fan_in_fan_out and not conv1d:
            return False
        raise self._adapter.refusal(
            f"the model has both Conv1D and Linear layers, and nothing says which the square {name!r} is. "
            f"{USE_PEFT}"
        )

    @cached_property
    def _layouts(self) -> tuple[list[str], list[str]]:
        """The weights whose bias or adapter shows them to be [in, out], and those shown to be [out, in]."""
        outputs = {
            name.removesuffix("bias") + "weight": tensor.size
            for name, tensor in self._base.items()
            if name.endswith(".bias")
        }
        for module, layer in self._adapter.layers.items():
            if not layer.is_embedding:
                outputs[self.weight_of(module)] = layer.up.shape[0]
        shapes = {name: self._base[name].shape for name in outputs if name in self._base}
        oblong = {name: shape for name, shape in shapes.items() if len(shape) == 2 and shape[0] != shape[1]}
        return (
            [name for name, shape in oblong.items() if shape[1] == outputs[name]],
            [name for name, shape in oblong.items() if shape[0] == outputs[name]],
        )

    def _prefix_change(self) -> tuple[str, str]:
        """The prefix to remove from the adapter's names and the one to add, so that they fit the base.

        transformers loads a bare model into one with a head, and the other way round, by one such prefix.
        """
        wanted = [f"{module}.weight" for module in self._adapter.layers]
        if not wanted or any(name in self._base for name in wanted):
            return "", ""
        example = wanted[0]
        changes = [(_first_segment(example), "")]
        changes += [("", prefix) for prefix in dict.fromkeys(map(_first_segment, self._base))]
        fitting = [
            (removed, added)
            for removed, added in changes
            if added + example.removeprefix(removed) in self._base
        ]
        if len(fitting) == 1:
            return fitting[0]
        return "", ""


def is_head(name: str) -> bool:
    """Whether this is a usual name for the weight of a language model's output layer."""
    return _HEAD.search(name) is not None


def _first_segment(name: str) -> str:
    return name.partition(".")[0] + "."


def _has_conv1d_name(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _CONV1D_NAMES
