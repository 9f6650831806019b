"""Which of the base's tensors an adapter changes, and which way round those are stored."""

import math
import re
from collections import Counter
from functools import cached_property

from weightsmith.errors import nearest
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.lora.adapter import USE_PEFT, Layer, LoraAdapter

# What GPT-2 and its relatives call their Conv1D layers, which store [in, out] where Linear stores [out, in].
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
_GENERATES = re.compile(r"CAUSAL_LM|SEQ_2_SEQ_LM|For(Causal|Masked)LM|LMHead|ForConditionalGeneration")
_TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight$"
)
_HEAD = re.compile(
    r"(^|\.)(lm_head(\.decoder)?|embed_out|proj_out|output|predictions\.decoder|vocab_projector)\.weight$"
)


class Targets:
    def __init__(self, base: Weights, adapter: LoraAdapter) -> None:
        self._base, self._adapter = base, adapter
        self._removed, self._added = self._prefixes()

    def name(self, key: str) -> str:
        """The base's name for one of the adapter's. A name that is new to the base stays as it is."""
        shifted = self._added + key.removeprefix(self._removed)
        return shifted if shifted in self._base else key

    def weight_of(self, module: str) -> str:
        for leaf in ("weight", "in_proj_weight"):
            if (name := self.name(f"{module}.{leaf}")) in self._base:
                return name
        raise self.missing(f"{module}.weight")

    def missing(self, name: str) -> Exception:
        if is_head(name) and self.tied_embeddings:
            return self.tie_refusal(name, repr(self.tied_embeddings[0]))
        match = nearest(name, list(self._base)[:2000])
        return self._adapter.refusal(
            f"it changes {name!r}, and the base has no such tensor"
            + (f" (the nearest is {match!r})" if match else "")
            + ". Is it for another model? If only the names differ, set source.rename."
        )

    def tie_refusal(self, name: str, other: str) -> Exception:
        return self._adapter.refusal(
            f"it changes {name!r}, which the base ties to {other}. Merged, it would change both, and the "
            "model would not answer as it did with the adapter. Save the base with the two untied."
        )

    @cached_property
    def tied_embeddings(self) -> list[str]:
        """safetensors files leave out a head that is tied, so a language model without a head has one."""
        config = self._adapter.config
        kind = config.task_type or str(config.auto_mapping.get("base_model_class"))
        if not _GENERATES.search(kind):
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

    def is_transposed(self, name: str, layer: Layer) -> bool:
        """Whether the weight is stored as [in, out]."""
        shape, outputs, inputs = self._base[name].shape, layer.up.shape[0], layer.down.shape[1:]
        as_stored = (
            shape == (outputs, *inputs) and math.prod(layer.up.shape[2:]) == 1 and not layer.is_embedding
        )
        transposed = len(shape) == 2 and shape == (*inputs, outputs)
        if as_stored and transposed:
            return self._is_square_transposed(name)
        if not (as_stored or transposed):
            raise self._adapter.refusal(
                f"it is for a {name!r} of {[outputs, *inputs]}, and the base's is {list(shape)}. "
                "Is it for another model?"
            )
        return transposed

    def _is_square_transposed(self, name: str) -> bool:
        """peft saves one fan_in_fan_out for all layers, which is the last layer's."""
        flag, (conv1d, linear) = self._adapter.config.fan_in_fan_out, self._layouts
        if any(map(_has_conv1d_name, conv1d)):
            return _has_conv1d_name(name)
        if not (linear if flag else conv1d) or (flag and _has_conv1d_name(name)):
            return flag
        raise self._adapter.refusal(
            f"the model has both Conv1D and Linear layers, and nothing says which the square {name!r} is. "
            f"{USE_PEFT}"
        )

    @cached_property
    def _layouts(self) -> tuple[list[str], list[str]]:
        """The weights that are shown to be [in, out], and [out, in], by their biases or by the adapter."""
        outputs = {
            name.removesuffix("bias") + "weight": tensor.size
            for name, tensor in self._base.items()
            if name.endswith(".bias")
        }
        for module, layer in self._adapter.layers.items():
            if not layer.is_embedding:
                outputs[self.weight_of(module)] = layer.up.shape[0]
        shapes = {name: self._base[name].shape for name in outputs if name in self._base}
        oblong = {name: shape for name, shape in shapes.items() if len(shape) == len({*shape}) == 2}
        return (
            [name for name, shape in oblong.items() if shape[1] == outputs[name]],
            [name for name, shape in oblong.items() if shape[0] == outputs[name]],
        )

    def _prefixes(self) -> tuple[str, str]:
        """transformers loads a bare model into one with a head, and the other way round, by one prefix."""
        wanted = [f"{module}.weight" for module in self._adapter.layers]
        if not wanted or any(name in self._base for name in wanted):
            return "", ""
        leading = dict.fromkeys(f"{name.partition('.')[0]}." for name in self._base)
        choices = [(f"{wanted[0].partition('.')[0]}.", ""), *(("", prefix) for prefix in leading)]
        fitting = [
            (removed, added)
            for removed, added in choices
            if added + wanted[0].removeprefix(removed) in self._base
        ]
        return fitting[0] if len(fitting) == 1 else ("", "")


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def _has_conv1d_name(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _CONV1D_NAMES
