"""A sentence-transformers model's `sentence_embedding`, through the library's own modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.transformers.preprocessing import TextBatches
from weightsmith.models.kinds.transformers.sentence_files import SentenceFiles
from weightsmith.models.kinds.transformers.sentences import SENTENCES
from weightsmith.schema.model import SENTENCE_EMBEDDING, GraphSpec, Output

# The `call` of the graph. It is no method of the model.
EMBED = "<sentence embedding>"
TOKEN_STATES = "last_hidden_state"


class SentenceHead:
    """The modules that follow the transformer: pooling, dense layers, normalising and the like.

    Their weights are side files, and no part of the source's. They compute in float32, on the CPU.
    """

    def __init__(self, saved: SentenceFiles, folder: Path) -> None:
        """`folder` has the kind's files."""
        self._length = saved.settings.get("truncate_dim")
        self._modules = [_load_module(each.type, folder, each.path) for each in saved.modules[1:]]

    def embed(self, result: Any, ids: torch.Tensor | None, mask: torch.Tensor | None) -> torch.Tensor:
        """The embedding of each text, given the transformer's result for these tokens."""
        states = result[TOKEN_STATES]
        if mask is None:
            mask = torch.ones_like(states[..., 0], dtype=torch.int64)
        features: dict[str, Any] = {"token_embeddings": _on_cpu(states), "attention_mask": mask.cpu()}
        if ids is not None:
            features["input_ids"] = ids.cpu()
        if "hidden_states" in result:
            features["all_layer_embeddings"] = tuple(map(_on_cpu, result["hidden_states"]))
        for module in self._modules:
            features = module(features)
        embedding: torch.Tensor = features[SENTENCE_EMBEDDING]
        if self._length:
            embedding = embedding[..., : self._length]
        return embedding.to(states.device, states.dtype)

    def after(self, model: torch.nn.Module) -> Callable[..., dict[str, Any]]:
        """A function that takes what the model takes, and adds the embedding to the model's result."""
        signature = inspect.signature(model.forward)

        def call(*positional: Any, **named: Any) -> dict[str, Any]:
            given = dict(zip(signature.parameters, positional, strict=False)) | named
            result = model(*positional, **named)
            embedding = self.embed(result, given.get("input_ids"), given.get("attention_mask"))
            return {**result, SENTENCE_EMBEDDING: embedding}

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call


class SentenceBatches(TextBatches):
    """Texts as the library's `encode` gives them to the model: single, after the prompt, and cut short."""

    def __init__(
        self, module: Any, tokenizer: Any, texts: list[tuple[str, ...]], saved: SentenceFiles
    ) -> None:
        if not texts and tokenizer is not None:
            texts = [(text,) for text in SENTENCES]
        texts = [(saved.default_prompt + first, *others) for first, *others in texts]
        if saved.transformer.get("do_lower_case"):
            texts = [tuple(map(str.lower, sample)) for sample in texts]
        super().__init__(module, tokenizer, texts)
        self.longest = min(self.longest, saved.max_length or self.longest)

    def compared(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        states, mask = outputs.get(TOKEN_STATES), inputs.get("attention_mask")
        if states is None or mask is None or states.shape[:-1] != mask.shape:
            return outputs
        # Pooling multiplies by the mask, so NaN at the padding must still show.
        return outputs | {TOKEN_STATES: states * mask.bool().unsqueeze(-1)}


def with_embedding(graph: GraphSpec) -> GraphSpec:
    """The transformer's graph, with the embedding as a second output.

    The token states stay first, since the library's ONNX backend and transformers.js pool by themselves.
    """
    outputs = {
        TOKEN_STATES: Output(at=TOKEN_STATES, compare="intermediate"),
        SENTENCE_EMBEDDING: Output(at=SENTENCE_EMBEDDING),
    }
    return replace(graph, call=EMBED, outputs=outputs)


def load_head(saved: SentenceFiles, folder: Path, model: Any) -> SentenceHead:
    """The modules that follow this model, once they have given an embedding of its states."""
    tokens = torch.ones(1, 3, dtype=torch.int64, device=model.device)
    with torch.no_grad():
        result = model(input_ids=tokens, attention_mask=tokens)
    try:
        head = SentenceHead(saved, folder)
        head.embed(result, tokens, tokens)
    except MemoryError:
        raise
    except Exception as error:
        text = " ".join(str(error).replace(str(folder), "the model's folder").split())
        raise WeightsmithError(
            f"sentence-transformers fails on its modules ({type(error).__name__}: {text[:300]})"
        ) from error
    return head


def _load_module(class_name: str, folder: Path, subfolder: str) -> torch.nn.Module:
    """One of the library's own modules. It reads a torch file with `weights_only`."""
    from sentence_transformers.util import import_from_string

    module_class: Any = import_from_string(class_name)
    if not (isinstance(module_class, type) and issubclass(module_class, torch.nn.Module)):
        raise TypeError(f"{class_name} is no module")
    load: Any = getattr(module_class, "load")  # noqa: B009
    module: torch.nn.Module = load(str(folder), subfolder=subfolder, local_files_only=True)
    return module.float().eval().requires_grad_(False)


def _on_cpu(states: torch.Tensor) -> torch.Tensor:
    return states.float().cpu()
