"""The checks that every artifact gets, around its format's own."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import CheckError
from weightsmith.formats.base import Details, Format
from weightsmith.formats.materials import Materials
from weightsmith.units import format_size

if TYPE_CHECKING:
    from weightsmith.models.compare import Comparison
    from weightsmith.models.inputs import Tensors

DEFAULT_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
DROPPED_HINT = "Dropped tensors are set to NaN in this check: the model needs one that keep or drop removes."


def check_artifact(materials: Materials, staging: Path, details: Details) -> Details:
    """Run every check on the staged files, and return the results by name."""
    format_ = materials.format
    path = staging / format_.job.file
    materials.progress("checking")
    results = dict(format_.check(materials, path, details))
    if (limit := format_.options.check.max_size) is not None:
        size = sum(file.stat().st_size for file in staging.rglob("*") if file.is_file())
        if size > limit:
            raise CheckError(
                f"it takes {format_size(size)} ({size} bytes), over check.max_size ({limit} bytes)"
            )
        results["max_size"] = {"size": size, "limit": limit}
    if compares_outputs(format_):
        results |= check_outputs(materials, path, details)
    elif format_.job.spec.model is not None and format_.can_run():
        # Without inputs nothing can be run, but the source must still fit the model.
        results["fits_model"] = {"tensors": len(materials.model().module.state_dict())}
    return results


def compares_outputs(format_: Format[Any]) -> bool:
    return format_.job.spec.runnable and format_.can_run()


def tolerance_of(format_: Format[Any]) -> float | None:
    """The largest relative L2 error allowed. A lossy artifact has only what its recipe gives."""
    given: float | None = format_.options.check.tolerance
    if given is not None or format_.is_lossy():
        return given
    return max(DEFAULT_TOLERANCES[dtype] for dtype in {"float32", *format_.precisions()})


def check_outputs(materials: Materials, path: Path, details: Details) -> Details:
    """Run the artifact and the source model on the same inputs, and hold the difference to `check`."""
    from weightsmith.models.compare import compare, top1_agreement

    format_, model = materials.format, materials.model()
    check, tolerance = format_.options.check, tolerance_of(format_)
    unbounded = format_.is_lossy() and not check.bounds_outputs
    materials.progress("comparing outputs")
    # All that needs the source model comes first: a runner may swap its weights out.
    cases = model.cases(format_.checked_dims(details))
    sizes = [case.dims for case in cases]
    cases += model.draws(format_.extra_draws(details), cases)
    samples = model.samples() if check.top1 is not None or unbounded else []
    expected = [model.reference(case) for case in (*cases, *samples)]
    source_score = model.source_score(check.metric) if check.metric else None

    scored = False
    with format_.runner(materials, path, details) as run:

        def run_for_metric(inputs: Tensors) -> Tensors:
            nonlocal scored
            scored = True
            return run(inputs)

        worst = max(
            (compare(run, case, outputs) for case, outputs in zip(cases, expected, strict=False)),
            key=lambda comparison: comparison.error,
        )
        failed = worst.error == math.inf or (tolerance is not None and worst.error > tolerance)
        agreement = top1_agreement(run, samples, expected[len(cases) :]) if samples and not failed else None
        score = model.score(check.metric, run_for_metric) if check.metric and not failed else None

    if failed:
        raise CheckError(_mismatch(materials, path, details, worst, tolerance))
    if unbounded:
        measured = f", and top-1 agreement {agreement:.1%}" if agreement is not None else ""
        raise CheckError(
            f"pruning and quantizing have no safe default tolerance. Measured against the source model: "
            f"relative L2 error {worst.error:.3g}{measured}. If that is acceptable, add to the artifact:\n"
            f"  check: {{tolerance: {_round_up(worst.error)}}}"
        )
    results: Details = {"outputs": {"error": _figure(worst.error), "tolerance": tolerance, "dims": sizes}}
    if check.top1 is not None:
        if agreement is None:
            raise CheckError(
                "check.top1 needs a first output with two or more classes to take the argmax of. "
                "Use check.tolerance or check.metric."
            )
        if agreement < check.top1:
            raise CheckError(f"top-1 agreement with the source model is {agreement:.4g}, under {check.top1}")
        results["top1"] = {"agreement": _figure(agreement), "least": check.top1}
    if check.metric and score is not None and source_score is not None:
        if not scored and tolerance is None:
            raise CheckError(
                f"check.metric: {check.metric['_target_']} never called its first argument, which runs the "
                "artifact, so its score says nothing about it"
            )
        most = check.metric["max_drop"]
        # The margin keeps 0.97 - 0.96 within a max_drop of 0.01.
        if source_score - score > most + 1e-12:
            raise CheckError(
                f"{check.metric['_target_']} falls from {source_score:.6g} to {score:.6g}, "
                f"by more than check.metric.max_drop ({most})"
            )
        results["metric"] = {"source": source_score, "artifact": score, "max_drop": most}
    return results


def _mismatch(
    materials: Materials, path: Path, details: Details, worst: Comparison, limit: float | None
) -> str:
    from weightsmith.models.inputs import FIRST_TOKEN

    format_ = materials.format
    message = worst.describe(limit)
    if worst.non_finite and (format_.options.keep or format_.options.drop):
        message += f" {DROPPED_HINT}"
    if where := format_.explain_mismatch(materials, path, details, worst.case.inputs):
        message += f" {where}"
    inputs = format_.job.spec.inputs.items()
    coins = [name for name, each in inputs if "float" not in each.dtype and not (each.range or each.data)]
    if masks := [name for name in coins if "mask" in name and not name.endswith(tuple(FIRST_TOKEN))]:
        message += (
            f" '{masks[0]}' holds random zeros and ones, and attention has no agreed result where all is "
            "masked: give it data, or `range: [1, 2]` for all ones."
        )
    return message


def _figure(value: float) -> float:
    return float(f"{value:.4g}")


def _round_up(error: float) -> str:
    """A tolerance with some room above the measured error, as YAML reads it."""
    return f"{float(f'{max(error * 1.25, 1e-4):.2g}'):g}"
