"""A model's tensors as llama.cpp wants them: under its names, in its row order, and in their types."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import gguf
import numpy as np
from msgspec.structs import replace

from weightsmith.checks.read_back import with_checksums
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.gguf.architecture import Architecture
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.tensors.digests import tensor_digests
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import Array, ArrayTensor, StreamTensor, Tensor, rechunk
from weightsmith.tensors.values import values
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.cast import CastReport, cast
from weightsmith.transforms.select import matching

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True)
class Tensors:
    # Cast, but not yet quantized.
    weights: Weights
    # Those that keep_dtype names.
    kept: list[str]
    cast: CastReport


def converted(source: Weights, model: Architecture, options: ArtifactOptions, threads: int | None) -> Tensors:
    names = _source_names(source, model, threads)
    kept = set(matching(source, options.keep_dtype, "keep_dtype"))
    matrices = {own: source[own] for own in names.values() if len(source[own].shape) > 1}
    patterns = tuple(each for each in options.keep_dtype if any(fnmatchcase(name, each) for name in matrices))
    narrowed, report = cast(Weights(matrices), replace(options, keep_dtype=patterns), threads)
    tensors: dict[str, Tensor] = {}
    for name, own in names.items():
        # llama.cpp multiplies and adds vectors only in float32.
        tensor = narrowed[own] if own in narrowed else _widened(source[own])
        if tensor.dtype.name not in FLOAT_TYPES:
            raise WeightsmithError(f"'{own}' is {tensor.dtype}, which llama.cpp can't run. Set dtype.")
        is_rotated = model.name == "llama" and re.search(r"\.attn_[qk]\.", name)
        tensors[name] = interleaved(tensor, model.head_size) if is_rotated else tensor
    if model.rope_divisors:
        tensors["rope_freqs.weight"] = ArrayTensor(np.array(model.rope_divisors, np.float32))
    return Tensors(with_checksums(Weights(tensors)), [n for n, own in names.items() if own in kept], report)


def interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + head_size / 2, and llama.cpp's Llama neighbours."""
    if tensor.shape[0] % head_size or head_size % 2:
        raise WeightsmithError(f"a projection of {tensor!r} has no heads of {head_size}. Check config.json.")
    width = tensor.size // tensor.shape[0]

    def heads() -> Iterator[Array]:
        for head in rechunk(tensor.chunks(), head_size * width):
            first, second = head.reshape(2, -1, width)
            yield np.hstack([first, second]).reshape(-1)

    return StreamTensor(tensor.dtype, tensor.shape, heads)


def _widened(tensor: Tensor) -> Tensor:
    return StreamTensor(
        FLOAT32, tensor.shape, lambda: (values(c, tensor.dtype).astype(np.float32) for c in tensor.chunks())
    )


def _source_names(source: Weights, model: Architecture, threads: int | None) -> dict[str, str]:
    """The source's name for each of llama.cpp's, in an order that owes nothing to the source's."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == model.name)
    table = gguf.get_tensor_name_map(architecture, model.layers)
    names, strangers = {}, []
    # Older checkpoints hold the rotary frequencies, which follow from the configuration.
    for own in (name for name in source if not name.endswith("rotary_emb.inv_freq")):
        found = (table.get_name(each, (".weight", ".bias")) for each in (own, f"model.{own}"))
        if (name := next(filter(None, found), None)) and name not in names:
            names[name] = own
        else:
            strangers.append(own)
    if strangers:
        raise WeightsmithError(
            f"llama.cpp's {model.name} has no place for {listing(strangers)}. "
            "Format gguf needs a causal language model that fits its config.json."
        )
    if model.is_tied and HEAD in names:
        # Without a head, llama.cpp uses the embeddings. An adapter may have made the two differ.
        pair = Weights({name: source[names.setdefault(name, names[HEAD])] for name in (EMBEDDINGS, HEAD)})
        if pair[HEAD] is pair[EMBEDDINGS] or len(set(tensor_digests(pair, threads).values())) == 1:
            del names[HEAD]
    if EMBEDDINGS not in names or not (model.is_tied or HEAD in names):
        lacking = "lm_head" if EMBEDDINGS in names else "embed_tokens"
        raise WeightsmithError(
            f"format gguf needs a causal language model, and the weights have no {lacking}"
        )
    return dict(sorted(names.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(6), item[0])))
