"""A model's tensors as llama.cpp wants them: under its names, in its row order and in its types."""

import glob
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import gguf
import numpy as np
from msgspec.structs import replace

from weightsmith.checks.read_back import with_checksums
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.gguf.architecture import Architecture
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.tensors.digests import tensor_digests
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.elements import values
from weightsmith.tensors.tensor import Array, ArrayTensor, StreamTensor, Tensor, rechunk
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.cast import CastReport, cast
from weightsmith.transforms.select import matching

EMBEDDINGS = "token_embd.weight"
HEAD = "output.weight"
# GGUF's name for each dtype that llama.cpp can run.
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

# A matrix of one expert, or without the expert's number, that of all of a layer's experts.
_EXPERTS = re.compile(
    r"(?:model\.)?layers\.(?P<layer>\d+)\.(?:mlp|block_sparse_moe)\.experts\."
    r"(?:(?P<expert>\d+)\.)?(?P<matrix>w[123]|(?:gate|up|down|gate_up)_proj)(?:\.weight)?"
)
# Which of llama.cpp's stacks each such matrix goes into.
_STACKS = {
    "w1": ("gate",),
    "w2": ("down",),
    "w3": ("up",),
    "gate_proj": ("gate",),
    "down_proj": ("down",),
    "up_proj": ("up",),
    "gate_up_proj": ("gate", "up"),
}
# The parts of a model with vision, in the older and the newer layout.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")


@dataclass(frozen=True)
class GgufTensors:
    """A model's tensors under llama.cpp's names."""

    # Cast, but not yet quantized.
    weights: Weights
    # The names of those that keep_dtype matches.
    kept: list[str]
    cast: CastReport


def convert_tensors(
    source: Weights, model: Architecture, options: ArtifactOptions, threads: int | None
) -> GgufTensors:
    """Rename, cast, stack and reorder the source's tensors, lazily."""
    origins = _source_names(source, model, threads)
    kept_sources = set(matching(source, options.keep_dtype, "keep_dtype"))
    # A stack has one type, so keeping one expert's matrix keeps the others' too.
    kept = [name for name, parts in origins.items() if kept_sources.intersection(parts)]
    narrow = [name for name, parts in origins.items() if not needs_float32(name, source[parts[0]])]
    matrices, report = _cast(
        Weights({part: source[part] for name in narrow for part in origins[name]}),
        {part for name in kept for part in origins[name]},
        options,
        threads,
    )
    tensors: dict[str, Tensor] = {}
    for name, parts in origins.items():
        first = parts[0]
        if first not in matrices:
            # Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight.
            tensor = _as_float32(source[first], plus_one=model.is_gemma and name.endswith("norm.weight"))
        elif name.endswith("_exps.weight"):
            tensor = _expert_stack(name, parts, matrices, model.experts)
        else:
            tensor = matrices[first]
        if tensor.dtype.name not in FLOAT_TYPES:
            raise WeightsmithError(f"'{first}' is {tensor.dtype}, which llama.cpp can't run. Set dtype.")
        if model.name == "llama" and re.search(r"\.attn_[qk]\.", name):
            tensor = interleaved(tensor, model.head_size)
        tensors[name] = tensor
    for name, divisors in model.rope_tensors.items():
        tensors[name] = ArrayTensor(np.array(divisors, np.float32))
    return GgufTensors(with_checksums(Weights(tensors)), kept, report)


def needs_float32(name: str, tensor: Tensor) -> bool:
    """llama.cpp takes vectors only in float32, and a rounded router would choose other experts."""
    return len(tensor.shape) < 2 or name.endswith(".ffn_gate_inp.weight")


def interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """A query or key projection with its rows in the order that llama.cpp's Llama rotates them in.

    transformers rotates row i of a head with row i + head_size / 2, and llama.cpp rotates adjacent rows.
    """
    if tensor.shape[0] % head_size or head_size % 2:
        raise WeightsmithError(f"a projection of {tensor!r} has no heads of {head_size}. Check config.json.")
    width = tensor.size // tensor.shape[0]

    def heads() -> Iterator[Array]:
        for head in rechunk(tensor.chunks(), head_size * width):
            first, second = head.reshape(2, -1, width)
            yield np.hstack([first, second]).reshape(-1)

    return StreamTensor(tensor.dtype, tensor.shape, heads)


def _cast(
    matrices: Weights, kept: Collection[str], options: ArtifactOptions, threads: int | None
) -> tuple[Weights, CastReport]:
    # `cast` refuses a pattern that matches nothing, and one of the recipe's may match only vectors.
    patterns = [pattern for pattern in options.keep_dtype if matching(matrices, [pattern])]
    matched = matching(matrices, patterns)
    patterns += [glob.escape(name) for name in matrices if name in kept and name not in matched]
    return cast(matrices, replace(options, keep_dtype=tuple(patterns)), threads)


def _as_float32(tensor: Tensor, plus_one: bool) -> Tensor:
    def chunks() -> Iterator[Array]:
        for chunk in tensor.chunks():
            numbers = values(chunk, tensor.dtype).astype(np.float32)
            yield numbers + 1 if plus_one else numbers

    return StreamTensor(FLOAT32, tensor.shape, chunks)


# Stacking the experts.


def _expert_stack(name: str, parts: Sequence[str], matrices: Weights, experts: int) -> Tensor:
    """One matrix of all of a layer's experts, from a tensor for each or from one for all."""
    tensors = [matrices[part] for part in parts]
    if "gate_up_proj" in parts[0]:
        tensors = [_half_of_rows(tensor, is_second=".ffn_up_" in name) for tensor in tensors]
    first = tensors[0]
    if len(tensors) == 1 and first.shape[:-2] == (experts,):
        return first
    is_alike = all((tensor.dtype, tensor.shape) == (first.dtype, first.shape) for tensor in tensors)
    if len(tensors) != experts or len(first.shape) != 2 or not is_alike:
        raise WeightsmithError(
            f"config.json has {experts} experts in a layer, and {listing(parts, 3)} are not {experts} "
            "matrices of one shape and type"
        )

    def chunks() -> Iterator[Array]:
        for tensor in tensors:
            yield from tensor.chunks()

    return StreamTensor(first.dtype, (experts, *first.shape), chunks)


def _half_of_rows(tensor: Tensor, is_second: bool) -> Tensor:
    """The first or the second half of each matrix's rows."""
    *outer, rows, width = tensor.shape
    half = rows // 2 * width

    def pieces() -> Iterator[Array]:
        position = 0
        for chunk in tensor.chunks():
            rest = chunk
            while rest.size:
                index, offset = divmod(position, half)
                piece, rest = rest[: half - offset], rest[half - offset :]
                position += piece.size
                if index % 2 == is_second:
                    yield piece

    if rows % 2 or not half:
        raise WeightsmithError(f"a gate_up_proj of {tensor!r} has no two halves")
    return StreamTensor(tensor.dtype, (*outer, rows // 2, width), pieces)


# Naming the tensors.


def _source_names(source: Weights, model: Architecture, threads: int | None) -> dict[str, list[str]]:
    """The source's names for each of llama.cpp's, in an order that doesn't depend on the source's."""
    names = _match_names(sorted(source, key=_with_padded_numbers), model)
    if model.is_tied and HEAD in names:
        # A checkpoint may hold a tied pair under the head's name only.
        names.setdefault(EMBEDDINGS, names[HEAD])
        # Without a head, llama.cpp uses the embeddings.
        if _are_equal(source[names[EMBEDDINGS][0]], source[names[HEAD][0]], threads):
            del names[HEAD]
    if model.name == "gemma2" and HEAD in names:
        raise WeightsmithError(
            "the model's lm_head is not tied to its embeddings, as llama.cpp's gemma2 needs"
        )
    if EMBEDDINGS not in names or not (model.is_tied or HEAD in names):
        missing = "lm_head" if EMBEDDINGS in names else "embed_tokens"
        raise WeightsmithError(
            f"format gguf needs a causal language model, and the weights have no {missing}"
        )
    return {name: names[name] for name in sorted(names, key=_with_padded_numbers)}


def _match_names(source_names: Iterable[str], model: Architecture) -> dict[str, list[str]]:
    """Look up each of the source's names. Only a stack of experts is made from several."""
    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(architectures[model.name], model.layers)
    names: dict[str, list[str]] = {}
    unknown = []
    for source_name in source_names:
        # Older checkpoints hold the rotary frequencies, which follow from the configuration.
        if source_name.endswith("rotary_emb.inv_freq") or (model.has_vision and _VISION.match(source_name)):
            continue
        plain = _LANGUAGE_MODEL.sub("", source_name) if model.has_vision else source_name
        match = _EXPERTS.fullmatch(plain)
        if match and int(match["layer"]) < model.layers and int(match["expert"] or 0) < model.experts:
            for stack in _STACKS[match["matrix"]]:
                names.setdefault(f"blk.{match['layer']}.ffn_{stack}_exps.weight", []).append(source_name)
            continue
        name = _look_up(table, plain)
        if name and name not in names:
            names[name] = [source_name]
        else:
            unknown.append(source_name)
    if unknown:
        raise WeightsmithError(
            f"llama.cpp's {model.name} has no place for {listing(unknown)}. "
            "Format gguf needs a causal language model that fits its config.json."
        )
    return names


def _look_up(table: gguf.TensorNameMap, name: str) -> str | None:
    if name == "lm_head.weight":
        # The table has no head for an architecture that always ties it.
        return HEAD
    suffixes = (".weight", ".bias")
    return table.get_name(name, suffixes) or table.get_name(f"model.{name}", suffixes)


def _are_equal(embeddings: Tensor, head: Tensor, threads: int | None) -> bool:
    if embeddings is head:
        return True
    digests = tensor_digests(Weights({EMBEDDINGS: embeddings, HEAD: head}), threads)
    return len(set(digests.values())) == 1


def _with_padded_numbers(name: str) -> str:
    """A key that sorts `blk.2` before `blk.10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)
