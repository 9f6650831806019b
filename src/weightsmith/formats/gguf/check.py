"""Checks a GGUF file against its source. A wrong one still writes fluent text, so numbers are compared."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from weightsmith.checks.logits import LogitsMeasure
from weightsmith.checks.measures import Measurements
from weightsmith.checks.metric import Metric
from weightsmith.checks.plan import CheckPlan, Comparison, Split
from weightsmith.checks.read_back import compare_tensors, reading_back
from weightsmith.checks.verdicts import (
    DEFAULT_TOLERANCES,
    BudgetError,
    OutputsDifferError,
    Thresholds,
    Top1Error,
    figure,
    judge,
)
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.gguf import llama_cpp
from weightsmith.formats.gguf.architecture import Architecture
from weightsmith.formats.gguf.experts import (
    TokenErrors,
    compare_experts,
    explained_error,
    rounding_activations,
)
from weightsmith.formats.gguf.files import open_gguf
from weightsmith.formats.gguf.inference import can_transformers_run, llama_cpp_logits, transformers_model
from weightsmith.formats.gguf.prompts import SourceEncoder, sample_texts
from weightsmith.formats.gguf.token_check import check_sample_ids, check_token_ids
from weightsmith.formats.gguf.tokenizer import read_tokenizer
from weightsmith.formats.materials import Materials
from weightsmith.memory import least_memory
from weightsmith.models.kinds.base import Opened
from weightsmith.models.placement import on_host
from weightsmith.progress import counting
from weightsmith.tensors.weights import Weights
from weightsmith.text import format_size

# Long enough for a wrong rope scaling to show, while the logits of a large vocabulary still fit in memory.
_PROMPT_TOKENS = 512


def read_back(
    path: Path, metadata: Mapping[str, Any], weights: Weights, is_lossy: bool, threads: int | None
) -> Details:
    """Raise CheckError unless the file holds this metadata and these tensors."""
    with reading_back():
        file = open_gguf(path)
    wrong = [key for key, value in metadata.items() if file.metadata.get(key) != _as_stored(value)]
    if wrong:
        raise CheckError(f"read back, its {listing(wrong)} is not what the source says")

    actual = dict(file.tensors)
    expected = dict(weights)
    if is_lossy:
        # A quantized tensor has only its shape in common with the source's.
        for name, tensor in weights.items():
            stored = file.stored.get(name)
            if stored and stored.type != tensor.dtype.name and stored.tensor.shape == tensor.shape:
                del actual[name], expected[name]
    compare_tensors(Weights(actual), Weights(expected), threads)
    return {"read_back": {"tensors": len(weights)}}


def compare_logits(
    plan: CheckPlan,
    materials: Materials,
    path: Path,
    details: Details,
    model: Architecture,
    split: Split | None,
) -> Comparison:
    """Compare the file's token ids and logits with the source model's."""
    materials.kind().require_libraries()
    _require_runtime(model, plan)
    if plan.check.metric or not llama_cpp.can_check():
        _require_room_for_reader(materials, bool(plan.check.metric))
    tokenizer = read_tokenizer(materials.kind(), model.vocabulary)
    encoder = SourceEncoder(tokenizer)
    texts = sample_texts(materials, split)
    figures: Details = {}
    if llama_cpp.can_check():
        runtime = "llama.cpp"
        run_prompts = _run_in_llama_cpp
        figures["token_ids"] = check_token_ids(
            materials, path, tokenizer, encoder, details["tokenizer"]["pre"]
        )
    else:
        runtime = "transformers"
        run_prompts = _run_in_transformers
        materials.warn(
            "no-llama-cpp",
            f"{llama_cpp.TOKENIZE} and {llama_cpp.RESULTS} are not both on PATH, so its logits come from "
            "transformers' reader, and its tokenizer and hyperparameters were only read back. "
            + llama_cpp.INSTALL,
        )

    reference = materials.session().reference()
    materials.progress("comparing logits")
    prompts = list(encoder.prompts(texts, min(_PROMPT_TOKENS, model.context)))
    measure = LogitsMeasure()
    token_errors = TokenErrors()
    prompt_ids = []
    with counting(2 * len(prompts)) as advance:
        for ids, logits in run_prompts(materials, path, model, encoder, prompts):
            advance(1)
            expected = _logits(reference.module, ids)
            measure.add(logits, expected)
            if model.experts:
                token_errors.add(logits, expected)
                prompt_ids.append(ids)
            # Otherwise they would stay in memory beside the next prompt's.
            del logits, expected
            advance(1)
    measured = measure.measurements(len(texts), runtime)

    # llama.cpp rounds the activations to the weights' type, also where the source had that type already.
    precisions = plan.precisions | (details["types"].keys() & DEFAULT_TOLERANCES.keys())
    if model.is_gemma and runtime == "llama.cpp":
        # It looks GELU up in a table of float16 values.
        precisions |= {"float16"}
    thresholds = Thresholds(plan.check, plan.is_lossy, frozenset(precisions))
    if model.experts:
        thresholds = _allowing_for_rerouting(thresholds, token_errors, reference.module, prompt_ids)
    try:
        figures |= _judge_logits(measured, thresholds)
        if model.experts and not plan.is_lossy:
            materials.progress("comparing experts")
            compare_experts(path, reference.module, model.layers, thresholds.rounding)
        if plan.check.metric:
            figures["metric"] = _judge_metric(materials, path, plan.check.metric, thresholds)
    except CheckError as error:
        return Comparison({}, measured, str(error))
    return Comparison(figures, measured)


def _as_stored(value: Any) -> Any:
    """A metadata value as it reads back. GGUF stores a float in 32 bits."""
    if isinstance(value, float):
        return float(np.float32(value))
    return value


def _require_runtime(model: Architecture, plan: CheckPlan) -> None:
    """Raise WeightsmithError if the check needs transformers' reader, and that can't run the file."""
    if plan.check.metric and (model.has_vision or not can_transformers_run(model)):
        raise WeightsmithError(
            "check.metric needs the file as a torch model, and transformers' reader can't make a "
            f"{model.model_type} model from it. Use check.tolerance or check.top1, which run in llama.cpp."
        )
    if not (llama_cpp.can_check() or can_transformers_run(model)):
        raise WeightsmithError(
            f"checking a {model.model_type} file needs {llama_cpp.TOKENIZE} and {llama_cpp.RESULTS}, since "
            f"transformers' reader can't run it. {llama_cpp.INSTALL}"
        )


def _require_room_for_reader(materials: Materials, has_metric: bool) -> None:
    """transformers' reader can't be streamed. It holds the whole model in float32."""
    needed = least_memory(materials.session().parameters, can_stream=False)
    budget = materials.session().machine.memory
    if needed <= budget:
        return
    remedy = f"llama.cpp needs no such room. {llama_cpp.INSTALL}"
    if has_metric:
        remedy = "Use check.tolerance or check.top1, which run in llama.cpp, in place of check.metric."
    raise WeightsmithError(
        f"transformers' reader takes about {format_size(needed)} of memory to run it, and the job has "
        f"{format_size(budget)} (project.max_memory). {remedy}"
    )


def _run_in_llama_cpp(
    materials: Materials, path: Path, model: Architecture, encoder: SourceEncoder, prompts: list[str]
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """For each prompt, the ids that llama.cpp makes of it and the file's logits."""
    if model.vocabulary % 4:
        # llama-results aborts unless the logits' size is a multiple of 16 bytes.
        prompts = [encoder.in_steps_of(prompt, 4) for prompt in prompts]
    room = 2 * _PROMPT_TOKENS
    if model.has_longrope:
        room = min(room, model.context)
    for prompt in prompts:
        ids, logits = llama_cpp_logits(path, prompt, room, materials.session().threads)
        check_sample_ids(materials, encoder, prompt, ids)
        yield ids, logits


def _run_in_transformers(
    materials: Materials, path: Path, model: Architecture, encoder: SourceEncoder, prompts: list[str]
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """For each prompt, the ids that the source's tokenizer makes of it and the file's logits."""
    module = transformers_model(path, materials.session().reference().module.config)
    for prompt in prompts:
        ids = encoder.ids(prompt)
        yield ids, _logits(module, ids)


def _logits(module: torch.nn.Module, ids: list[int]) -> torch.Tensor:
    with torch.no_grad():
        result = module(torch.tensor([ids], device=next(module.parameters()).device), use_cache=False)
    if "logits" not in result:
        raise WeightsmithError(f"{type(module).__name__} gives no logits. Set kind.task to text-generation.")
    return on_host(result["logits"][0])


def _allowing_for_rerouting(
    thresholds: Thresholds, in_file: TokenErrors, module: torch.nn.Module, prompts: list[list[int]]
) -> Thresholds:
    """For a mixture of experts over the default tolerance, that tolerance with what rerouting explains."""
    tolerance = thresholds.tolerance
    if tolerance is None or thresholds.check.tolerance is not None or in_file.pooled() <= tolerance:
        return thresholds
    narrowest = max({"float32", *thresholds.precisions}, key=DEFAULT_TOLERANCES.__getitem__)
    in_source = TokenErrors()
    for ids in prompts:
        with rounding_activations(module, getattr(torch, narrowest)):
            rounded = _logits(module, ids)
        in_source.add(rounded, _logits(module, ids))
    check = replace(thresholds.check, tolerance=figure(explained_error(in_file, in_source, tolerance)))
    return dataclasses.replace(thresholds, check=check)


def _judge_logits(measured: Measurements, thresholds: Thresholds) -> Details:
    """The usual verdict. A failure also names the runtime, and gives all three figures."""
    try:
        return judge(measured, thresholds)
    except BudgetError as error:
        problem = str(error)
        if isinstance(error, OutputsDifferError):
            problem = f"its logits are over the tolerance {thresholds.tolerance:g}"
        elif isinstance(error, Top1Error):
            problem = f"its top-1 agreement is under {thresholds.check.top1}"
        raise BudgetError(f"in {measured.runtime}, {problem}: {measured.describe()}.") from None


def _judge_metric(
    materials: Materials, path: Path, spec: Mapping[str, Any], thresholds: Thresholds
) -> Details:
    """`check.metric` calls a torch model, so the file is loaded with transformers' reader."""
    model = materials.model()
    metric = Metric(model, spec)
    config = model.module.config
    with model.session.with_loader(lambda: Opened(transformers_model(path, config))) as instance:
        return metric.judge(model.with_instance(instance), is_needed=thresholds.tolerance is None)
