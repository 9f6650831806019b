"""Runs an artifact and the source model on the same cases, and holds the difference to `check`."""

import dataclasses
import inspect
from typing import Any

import msgspec

from weightsmith.checks.batches import in_batches
from weightsmith.checks.cases import Cases
from weightsmith.checks.compare import DROPPED_HINT
from weightsmith.checks.evidence import (
    warn_of_fused_attention,
    warn_of_weak_outputs,
    warn_of_what_a_graph_loses,
)
from weightsmith.checks.inputs import Trials
from weightsmith.checks.measures import measure
from weightsmith.checks.metric import Metric
from weightsmith.checks.overflow import OverflowWatch
from weightsmith.checks.random_ops import Noise, check_noise, noise_of
from weightsmith.checks.samples import FEW_SAMPLES, MANY_SAMPLES, open_labels, sample_cases
from weightsmith.checks.verdicts import BudgetError, OutputsDifferError, Standard, judge
from weightsmith.errors import CheckError
from weightsmith.formats.base import Details
from weightsmith.formats.graphs import Part
from weightsmith.formats.materials import Materials
from weightsmith.models.hyperparameters import contradictions
from weightsmith.models.inputs import FIRST_TOKEN
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import locate


def warn_of_the_model(materials: Materials) -> None:
    """A check compares with the model that the recipe makes, which may not be the one that was trained."""
    session = materials.model().session
    if session.spec.source != "model" and session.spec.model is not None:
        defaults = _defaults(locate(session.spec.model["_target_"], "model"))
        if found := contradictions(session.kind.arguments(), materials.source().checkpoint, defaults):
            materials.warn("hyperparameters", " ".join(map(str, found[:3])))
    if names := session.new_weights:
        materials.warn(
            "new-weights",
            f"the model's constructor reports that it initialised {names} anew, so the artifact holds random "
            "values. Use a checkpoint that has them, or the class that it was trained with.",
        )


def _defaults(target: Any) -> dict[str, Any]:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def compare_outputs(part: Part, details: Details, is_first: bool = True) -> Details:
    """Of several graphs, the first gives the classes and the scores. The others are held to the tolerance."""
    format_, materials, model = part.format, part.materials, part.materials.model()
    check = format_.options.check
    is_unbounded = format_.is_lossy() and not check.bounds_outputs
    if not is_first and check.bounds_outputs:
        tolerance = check.tolerance if check.tolerance is not None or not format_.is_lossy() else 1.0
        check = msgspec.structs.replace(
            check, tolerance=tolerance, top1=None, metric=None, accuracy_drop=None
        )
    standard = Standard(check, format_.is_lossy(), frozenset(format_.precisions()))
    trials = materials.trials(format_.checked_dims(details))
    materials.progress("comparing outputs")

    # All that needs the source model comes first, so that it needn't be in memory beside the artifact.
    may_freeze = format_.is_graph() and format_.may_freeze(details)
    cases = trials.cases(with_probes=may_freeze)
    counts_classes = check.top1 is not None or check.accuracy_drop is not None or is_unbounded
    if counts_classes or (model.data and not format_.copies_the_source(materials)):
        most = check.samples or (MANY_SAMPLES if counts_classes or standard.is_lossy else FEW_SAMPLES)
        if model.batches and model.batches.most and not check.samples:
            most = min(most, model.batches.most)
        # Only real samples judge a lossy graph, so they must show whether it mixes the samples of a batch.
        together = standard.is_lossy and format_.is_graph()
        cases.add(sample_cases(model, most, trials.varied, half=materials.half, together=together))
    labels = open_labels(model) if check.accuracy_drop is not None else None
    metric = Metric(model, check.metric) if check.metric else None
    if metric and not (metric.runs_the_model or standard.is_lossy):
        standard = dataclasses.replace(standard, check=msgspec.structs.replace(check, metric=None))
    if not format_.copies_the_source(materials):
        warn_of_weak_outputs(cases, metric is not None, materials.warn)
    if format_.is_graph():
        warn_of_what_a_graph_loses(model, trials.usual[0], trials.usual[1], materials.warn)
        warn_of_fused_attention(model, [*trials.usual, *trials.padded], materials.warn)
    if may_freeze and not format_.keeps_control_flow():
        trials.probes.warn(materials.warn)
    if standard.is_lossy and not metric and (doubt := _judged_on_noise(model, cases.has_samples)):
        materials.warn("noise-samples", doubt)

    noise = noise_of(model) if format_.is_graph() else Noise()
    # Frozen noise would pass the comparison, whose seed is the export's.
    if noise.problem:
        raise CheckError(noise.problem)
    is_half = format_.holds_weights and (format_.options.dtype or "") in ("float16", "")
    is_half = is_half and "float16" in format_.precisions()

    try:
        with format_.runner(materials, part.path, details) as run:
            any_shape = standard.tolerance is None and check.has_score
            watch = OverflowWatch(model, run)
            found = measure(watch.run if is_half else run, cases, counts_classes, labels, any_shape)
            materials.measured.append(found)
            results = judge(found, standard, materials.warn)
            watch.warn(materials.warn)
            if noise.operators:
                tolerance = None if standard.is_lossy else standard.tolerance
                results["noise"] = check_noise(model, trials.usual[0], run, tolerance)
            if metric:
                batched = in_batches(run, model.run, _fixed_batches(trials) if format_.is_graph() else {})
                results["metric"] = metric.judge(batched, is_needed=standard.tolerance is None)
    except BudgetError as error:
        hints = _hints(part, details, error, cases) if isinstance(error, OutputsDifferError) else []
        is_searching = materials.half is not None
        if (
            not is_searching
            and standard.is_lossy
            and (cases.has_samples or metric)
            and format_.search_space()
        ):
            hints.append(f"`weightsmith tune {format_.job.task} --for size` looks for options that pass.")
        advice = " ".join(filter(None, hints))
        raise CheckError(f"{str(error).rstrip('.')}. {advice}" if advice else str(error)) from None
    results["outputs"]["dims"] = [case.dims for case in trials.sizes]
    results["outputs"]["real"] |= cases.has_samples or (bool(model.data) and not standard.is_lossy)
    return results


def _fixed_batches(trials: Trials) -> dict[str, int]:
    example, varied = trials.sizes[0], trials.varied
    return {
        name: len(example.inputs[name])
        for name, spec in trials.model.tensors.items()
        if spec.axes
        and (isinstance(spec.axes[0], int) or (varied is not None and spec.axes[0] not in varied))
    }


def _judged_on_noise(model: ModelRunner, has_samples: bool) -> str | None:
    if has_samples:
        state = model.spec.feeds.values()
        for name, each in model.tensors.items():
            if (
                "float" in each.dtype
                and (each.data, each.range, each.fill) == (None,) * 3
                and name not in state
            ):
                return (
                    f"it is lossy, and its input '{name}' was noise beside the real samples of the others. "
                    "Give that input `data`, or a `range` or `fill` that fits its real values."
                )
        return None
    if model.data:
        return (
            "its samples had to be repeated to fill the inputs' sizes, so the error says little about real "
            "ones. Give it longer samples, or make the axis dynamic."
        )
    key = "samples" if model.spec.kind else f"inputs.{next(iter(model.tensors))}.data"
    return (
        "it is lossy, and was compared on noise, which says little about its error on real inputs. "
        f"Give `{key}` some real samples."
    )


def _hints(part: Part, details: Details, error: OutputsDifferError, cases: Cases) -> list[str]:
    format_, model, difference = part.format, part.materials.model(), error.difference
    case, _ = cases[difference.index]
    hints = []
    if (format_.options.keep or format_.options.drop) and (difference.problem or not format_.is_lossy()):
        hints.append(DROPPED_HINT)
    if state := part.materials.warnings.get("stateful-model"):
        hints.append(f"Also, {state}")
    if case.step:
        hints.append(
            "Each side goes on from its own state, so the file may ignore the state that it is given."
        )
    if "has the shape" in difference.problem and (format_.is_lossy() or format_.precisions()):
        hints.append(f"For detections, set `outputs: {{{difference.output}: {{compare: rows}}}}`.")
    if (
        format_.is_graph()
        and format_.may_freeze(details)
        and not (format_.is_lossy() or format_.keeps_control_flow())
    ):
        hints.append(part.materials.trials(format_.checked_dims(details)).probes.blame())
    hints.append(format_.explain_mismatch(part.materials, part.path, details, case.inputs))
    tensors = model.tensors.items()
    coins = [
        n for n, s in tensors if "float" not in s.dtype and not (s.range or s.data or s.fill is not None)
    ]
    if masks := [name for name in coins if "mask" in name and not name.endswith(tuple(FIRST_TOKEN))]:
        hints.append(
            f"'{masks[0]}' holds random zeros and ones, and attention has no agreed result where all is "
            "masked: give it data, or `fill: 1` for all ones."
        )
    return hints
