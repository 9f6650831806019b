"""Holds a GGUF file to its source. A wrong one still writes fluent text, so ids and logits are compared."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.checks.measures import Measurements, OutputMeasure, Piece
from weightsmith.checks.metric import Metric
from weightsmith.checks.read_back import compare_tensors, reading_back
from weightsmith.checks.samples import FEW_SAMPLES
from weightsmith.checks.verdicts import DEFAULT_TOLERANCES, Standard, figure
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Format
from weightsmith.formats.gguf import inference as consumers
from weightsmith.formats.gguf import llama_cpp
from weightsmith.formats.gguf.files import open_gguf
from weightsmith.formats.gguf.prompts import Encoder
from weightsmith.formats.gguf.tokenizer import read_tokenizer
from weightsmith.formats.materials import Materials
from weightsmith.formats.settling import settle
from weightsmith.models.kinds.base import Opened
from weightsmith.models.kinds.samples import read_texts
from weightsmith.models.kinds.transformers.sentences import SENTENCES
from weightsmith.tensors.weights import Weights

# Long enough for a wrong rope scaling to show, while the logits of a large vocabulary still fit in memory.
_PROMPT_TOKENS = 512


def read_back(
    path: Path, metadata: Mapping[str, Any], weights: Weights, is_lossy: bool, threads: int | None
) -> Details:
    with reading_back():
        file = open_gguf(path)
    rounded = {key: float(np.float32(v)) if isinstance(v, float) else v for key, v in metadata.items()}
    if wrong := [key for key, value in rounded.items() if file.metadata.get(key) != value]:
        raise CheckError(f"read back, its {listing(wrong)} is not what the source says")
    # A quantized tensor has only its shape in common with the source's.
    changed = {
        name
        for name, each in file.stored.items()
        if is_lossy and name in weights and each.type != weights[name].dtype.name
        if each.tensor.shape == weights[name].shape
    }
    found, expected = (
        {n: t for n, t in each.items() if n not in changed} for each in (file.tensors, weights)
    )
    compare_tensors(Weights(found), Weights(expected), threads)
    return {"read_back": {"tensors": len(weights)}}


@dataclass
class _Sums:
    squared_error: float = 0
    squared_norm: float = 0
    divergence: float = 0
    agreeing: int = 0
    tokens: int = 0

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if not expected.isfinite().all():
            raise WeightsmithError("the source model's logits hold NaN or infinities. Check its weights.")
        if actual.shape != expected.shape or not actual.isfinite().all():
            raise CheckError("its logits hold NaN or infinities, or are not one for each token")
        for ours, theirs in zip(torch.split(actual, 16), torch.split(expected, 16), strict=True):
            ours, theirs = ours.double(), theirs.double()
            self.squared_error += float((ours - theirs).square().sum())
            self.squared_norm += float(theirs.square().sum())
            self.agreeing += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
            self.divergence += float((theirs.exp() * (theirs - ours)).sum())
        self.tokens += len(expected)


def check_outputs(format_: Format[Any], materials: Materials, path: Path, details: Details) -> Details:
    check, results = format_.options.check, dict[str, Any]()
    materials.kind().require_libraries()
    encoder, texts = Encoder(read_tokenizer(materials.kind())), _texts(materials)
    if llama_cpp.can_check():
        awkward = encoder.awkward(details["tokenizer"]["pre"])
        ids = consumers.llama_cpp_ids(path, awkward)
        if problem := _difference(encoder, ids, encoder.ids(awkward, with_special=True)):
            raise CheckError(f"llama.cpp splits text differently from the source's tokenizer: {problem}")
        results["token_ids"] = {"equal": len(ids)}
    else:
        materials.warn(
            "no-llama-cpp",
            f"{llama_cpp.TOKENIZE} and {llama_cpp.RESULTS} are not both on PATH, so its logits come from "
            "transformers' reader, and its tokenizer and hyperparameters were only read back. "
            + llama_cpp.INSTALL,
        )
    session = materials.open_session()
    materials.progress("comparing logits")
    sums, length = _Sums(), min(_PROMPT_TOKENS, details["context_length"])
    for ids, logits in _runs(materials, path, encoder, list(encoder.prompts(texts, length))):
        sums.add(logits, _logits(session.module, ids))
    piece = Piece(0, "", True, sums.tokens, sums.squared_error, sums.squared_norm)
    measures = {"logits": OutputMeasure("logits", pieces=[piece])}
    materials.measured.append(Measurements(measures, samples=len(texts), real=True))
    # llama.cpp rounds the activations to the weights' type, also where the source had that type already.
    precisions = format_.precisions() | (details["types"].keys() & DEFAULT_TOLERANCES.keys())
    standard = Standard(check, format_.is_lossy(), frozenset(precisions))
    results |= _judge(sums, standard, len(texts), "llama.cpp" if llama_cpp.can_check() else "transformers")
    if check.metric:
        settle(format_, materials)
        model = materials.model()
        metric, config = Metric(model, check.metric), model.module.config
        with model.session.holding_opened(lambda: Opened(consumers.transformers_model(path, config))):
            results["metric"] = metric.judge(model.run, is_needed=standard.tolerance is None)
    return results


def _texts(materials: Materials) -> list[str]:
    rows = read_texts(materials.job.spec.samples, materials.root)
    # llama.cpp doesn't normalize Unicode.
    texts = [unicodedata.normalize("NFC", " ".join(row)).strip() for row in rows]
    texts = list(filter(None, texts)) or list(SENTENCES)
    if materials.half is not None:
        texts = texts[materials.half :: 2] or texts
    count = min(len(texts), materials.options.check.samples or FEW_SAMPLES)
    return [texts[index * len(texts) // count] for index in range(count)]


def _runs(
    materials: Materials, path: Path, encoder: Encoder, prompts: list[str]
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """The ids of each prompt, and the file's logits."""
    if not llama_cpp.can_check():
        module = consumers.transformers_model(path, materials.open_session().module.config)
        yield from ((ids, _logits(module, ids)) for ids in map(encoder.ids, prompts))
        return
    for prompt in prompts:
        ids, logits = consumers.llama_cpp_logits(path, prompt, 2 * _PROMPT_TOKENS, materials.job.spec.threads)
        if problem := _difference(encoder, ids, encoder.ids(prompt)):
            materials.warn(
                "other-tokens",
                f"llama.cpp splits a sample differently from the source's tokenizer: {problem} "
                "If your texts are like it, give llama.cpp token ids and not text.",
            )
        yield ids, logits


def _logits(module: torch.nn.Module, ids: list[int]) -> torch.Tensor:
    with torch.no_grad():
        result = module(torch.tensor([ids]), use_cache=False)
    if "logits" not in result:
        raise WeightsmithError(f"{type(module).__name__} gives no logits. Set kind.task to text-generation.")
    logits: torch.Tensor = result["logits"][0]
    return logits


def _difference(encoder: Encoder, found: list[int], expected: list[int]) -> str:
    if found == expected:
        return ""
    same = [ours == theirs for ours, theirs in zip(found, expected, strict=False)]
    at = [*same, False].index(False)
    ours, theirs = (encoder.pieces(ids[at : at + 4]) for ids in (found, expected))
    return f"from token {at} on it has {ours}, and the source {theirs}."


def _judge(sums: _Sums, standard: Standard, samples: int, runtime: str) -> Details:
    check, tolerance = standard.check, standard.tolerance
    error, agreement = math.sqrt(sums.squared_error / (sums.squared_norm or 1)), sums.agreeing / sums.tokens
    divergence = max(sums.divergence / sums.tokens, 0.0)
    measured = (
        f"relative L2 error {error:.3g}, KL divergence {divergence:.3g}, top-1 agreement {agreement:.1%}"
    )
    if standard.is_lossy and not check.bounds_outputs:
        raise CheckError(
            f"pruning and quantizing have no safe default tolerance. Measured in {runtime} against the "
            f"source model: {measured}. If that is acceptable, add to the artifact:\n"
            f"  check: {{tolerance: {float(f'{max(error * 1.25, 1e-4):.2g}'):g}}}"
        )
    if tolerance is not None and error > tolerance:
        raise CheckError(f"in {runtime}, its logits are over the tolerance {tolerance:g}: {measured}.")
    if check.top1 is not None and agreement < check.top1:
        raise CheckError(f"in {runtime}, its top-1 agreement is under {check.top1}: {measured}.")
    results: Details = {
        "outputs": {"error": figure(error), "tolerance": tolerance, "samples": samples, "real": True},
        "logits": {"runtime": runtime, "tokens": sums.tokens, "kl_divergence": figure(divergence)},
    }
    if check.top1 is not None:
        results["top1"] = {"agreement": figure(agreement), "least": check.top1}
    return results
