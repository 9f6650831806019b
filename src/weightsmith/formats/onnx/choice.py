"""Exports the model, and under `exporter: auto` tries the other exporter when one fails.

Exports are judged in the model's own precision, against the model holding the same weights, and never
by `check`: that key must not change the bytes.
"""

import math
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
import torch

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.checks import DEFAULT_TOLERANCES, DROPPED_HINT
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.divergence import locate_divergence
from weightsmith.formats.onnx.exporters import LAST_TORCHSCRIPT_OPSET, Request, export
from weightsmith.formats.onnx.format import OnnxFormat
from weightsmith.formats.onnx.readback import check_header
from weightsmith.formats.onnx.scrub import scrub
from weightsmith.formats.onnx.signature import declare_outputs, expected_signature
from weightsmith.models.compare import Comparison, check_comparable, compare
from weightsmith.models.inputs import Case, Tensors

GOOD = DEFAULT_TOLERANCES["float32"]
# A lossy artifact's check is too loose to see a wrong export, so its export is held to this.
GOOD_ENOUGH_FOR_LOSSY = 1e-2
# Inputs that the trace has not seen, for a model whose code turned tensors into Python values.
DRAWS_AFTER_FREEZING = 8


@dataclass
class Candidate:
    exporter: str
    model: ir.Model
    path: Path
    extra_draws: int
    # None if there was no need to judge it.
    worst: Comparison | None = None

    @property
    def error(self) -> float:
        return self.worst.error if self.worst else 0.0


def choose_export(format_: OnnxFormat, materials: Materials, target: Path) -> tuple[Candidate, Details]:
    """The first good export, or else the nearest. Each is saved in a folder beside `target`, by its name."""
    opset, model = format_.exported("opset"), materials.model()
    if opset > onnx.defs.onnx_opset_version():
        raise WeightsmithError(
            f"opset: onnx {onnx.__version__} has none above {onnx.defs.onnx_opset_version()}"
        )
    signature = expected_signature(format_, model)
    request = Request(
        model, signature, model.cases(format_.dynamic_dims), opset, format_.exported("fold_constants")
    )
    exporters = _exporters(format_.exported("exporter"), opset)
    candidates: list[Candidate] = []
    failures: dict[str, str] = {}
    for exporter in exporters:
        materials.progress(f"exporting with {exporter}")
        try:
            candidate = _candidate(format_, materials, request, exporter, target)
            if len(exporters) > 1 or format_.is_lossy() or narrow_model_hint(model.module):
                candidate.worst = _judge(format_, materials, request, candidate)
        except CheckError as error:
            failures[exporter] = str(error)
        else:
            candidates.append(candidate)
            if candidate.worst is None or candidate.error <= GOOD:
                break
            failures[exporter] = candidate.worst.describe(GOOD)
        print(f"{format_.job.task}: {exporter}: {failures[exporter]}", file=sys.stderr)
    limit = GOOD_ENOUGH_FOR_LOSSY if format_.is_lossy() else math.inf
    if not (usable := [candidate for candidate in candidates if candidate.error < limit]):
        raise CheckError(_no_export(format_, materials, candidates, failures))
    best = min(usable, key=lambda candidate: candidate.error)
    judged = {candidate.exporter for candidate in candidates}
    rejected = {
        name: "wrong outputs" if name in judged else "no valid export"
        for name in failures
        if name != best.exporter
    }
    return best, {"exporter": best.exporter, "rejected": rejected, "extra_draws": best.extra_draws}


def narrow_model_hint(module: torch.nn.Module) -> str:
    """transformers makes a model in its checkpoint's dtype, without being asked to."""
    for dtype in ("bfloat16", "float16"):
        if any(parameter.dtype == getattr(torch, dtype) for parameter in module.parameters()):
            return (
                f"The model itself is in {dtype}: make it in float32 (with transformers, add "
                "`dtype: float32` to `model`), and set `dtype: float16` on the artifact for a smaller file."
            )
    return ""


def _exporters(choice: str, opset: int) -> list[str]:
    if choice != "auto":
        return [choice]
    # TorchScript comes first because it is several times faster, and has every older opset natively.
    return ["torchscript", "dynamo"] if opset <= LAST_TORCHSCRIPT_OPSET else ["dynamo"]


def _candidate(
    format_: OnnxFormat, materials: Materials, request: Request, exporter: str, target: Path
) -> Candidate:
    folder = target.parent / exporter
    with materials.module():
        made = export(exporter, request, folder / "raw")
    declare_outputs(made.model.graph, request.signature, request.model, request.cases)
    check_header(made.model, request.opset, request.signature)
    scrub(made.model, format_.metadata)
    files.save(made.model, folder / "saved" / target.name)
    draws = DRAWS_AFTER_FREEZING if made.froze_values else int(len(request.cases) == 1)
    return Candidate(exporter, made.model, folder / "saved" / target.name, draws)


def _judge(format_: OnnxFormat, materials: Materials, request: Request, candidate: Candidate) -> Comparison:
    materials.progress(f"trying {candidate.exporter}'s export")
    format_.runtime.check_validity(candidate.path)
    cases = [*request.cases, *request.model.draws(candidate.extra_draws, request.cases)]
    expected = _same_weights_outputs(format_, materials, cases)
    run = format_.runtime.open(candidate.path, list(expected[0]), remember=True)
    comparisons = [compare(run, case, outputs) for case, outputs in zip(cases, expected, strict=True)]
    return max(comparisons, key=lambda comparison: comparison.error)


def _same_weights_outputs(format_: OnnxFormat, materials: Materials, cases: list[Case]) -> list[Tensors]:
    model, options = materials.model(), format_.options
    references = [model.reference(case) for case in cases]
    for case, outputs in zip(cases, references, strict=True):
        check_comparable(case, outputs)
    if not (materials.parent or options.keep or options.drop or options.prune):
        return references
    with materials.module():
        results = [model.run(case.inputs) for case in cases]
    for result in results:
        for name, output in result.items():
            if output.isnan().any():
                hint = f" {DROPPED_HINT}" if options.keep or options.drop else ""
                raise WeightsmithError(f"with this artifact's weights, output '{name}' holds NaN.{hint}")
    return results


def _no_export(
    format_: OnnxFormat, materials: Materials, candidates: list[Candidate], failures: dict[str, str]
) -> str:
    for candidate in candidates:
        if candidate.worst:
            with materials.module():
                where = locate_divergence(
                    materials.model(), candidate.path, candidate.worst.case.inputs, GOOD
                )
            failures[candidate.exporter] += f" {where}"
    lines = [f"no right export at opset {format_.exported('opset')} could be made."]
    lines += [textwrap.indent(f"{exporter}: {why}".strip(), "  ") for exporter, why in failures.items()]
    if hint := narrow_model_hint(materials.model().module):
        lines.append(f"  {hint}")
    elif format_.dynamic_dims:
        lines.append(
            "  If the model fixes a size, as a branch on a shape does, mend it or set `dynamic: false`."
        )
    if format_.exported("exporter") != "auto":
        lines.append("  `exporter: auto` would try the other exporter too.")
    return "\n".join(lines)
