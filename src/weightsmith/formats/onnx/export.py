"""Exports the model, and under `exporter: auto` tries the other exporter when one fails.

Exports are judged in the model's own precision, against the model holding the same weights, and never
by `check`: that key must not change the bytes.
"""

import math
import sys
import textwrap
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from weightsmith.checks.compare import Difference
from weightsmith.checks.measures import measure
from weightsmith.checks.random_ops import noise_of
from weightsmith.checks.verdicts import DEFAULT_TOLERANCES
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.cleanup import scrub
from weightsmith.formats.onnx.divergence import locate_divergence
from weightsmith.formats.onnx.exporters import LAST_TORCHSCRIPT_OPSET, Request, export
from weightsmith.formats.onnx.footprint import loading_bytes
from weightsmith.formats.onnx.layers import names_in
from weightsmith.formats.onnx.random_decompositions import plain_draws
from weightsmith.formats.onnx.read_back import check_header
from weightsmith.formats.onnx.runtime import Runtime
from weightsmith.formats.onnx.settings import Settings
from weightsmith.formats.onnx.signature import declare_outputs, expected_signature
from weightsmith.formats.runtime.export import GOOD_ENOUGH_FOR_LOSSY, exporting
from weightsmith.formats.runtime.runner import running
from weightsmith.models.graph import Graph
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner

GOOD = DEFAULT_TOLERANCES["float32"]


@dataclass
class SavedExport:
    exporter: str
    path: Path
    may_freeze: bool
    # The details that lead from its weights to the state dict's names.
    names: Details
    # Its largest difference, and the inputs that gave it. None if there was no need to judge it.
    worst: tuple[Difference, Tensors] | None = None

    @property
    def error(self) -> float:
        return self.worst[0].error if self.worst else 0.0


def choose_export(
    make_graph: Callable[[], Graph], settings: Settings, materials: Materials, runtime: Runtime, target: Path
) -> tuple[SavedExport, Details]:
    """The first good export, or else the nearest. Each is saved in a folder beside `target`, by its name."""
    if settings.opset > onnx.defs.onnx_opset_version():
        raise WeightsmithError(
            f"opset: onnx {onnx.__version__} has none above {onnx.defs.onnx_opset_version()}"
        )
    exporters = _exporters(settings)
    is_judged = bool(narrow_model_hint(materials.model())) or len(exporters) > 1 or settings.is_lossy
    exports: list[SavedExport] = []
    failures: dict[str, str] = {}
    for exporter in exporters:
        materials.progress(f"exporting with {exporter}")
        try:
            path = target.parent / exporter / target.name
            saved = _save_export(exporter, make_graph(), settings, materials, path)
            if is_judged:
                saved.worst = _judge(saved, settings, materials, runtime)
        except CheckError as error:
            failures[exporter] = str(error)
        else:
            exports.append(saved)
            if saved.worst is None or saved.error <= GOOD:
                break
            failures[exporter] = saved.worst[0].describe(GOOD)
        print(f"{materials.job.task}: {exporter}: {failures[exporter]}", file=sys.stderr)
    limit = GOOD_ENOUGH_FOR_LOSSY if settings.is_lossy else math.inf
    if not (usable := [each for each in exports if each.error < limit]):
        raise CheckError(_no_export(settings, materials, exports, failures))
    best = min(usable, key=lambda each: each.error)
    judged = {each.exporter for each in exports}
    rejected = {
        name: "wrong outputs" if name in judged else "no valid export"
        for name in failures
        if name != best.exporter
    }
    return best, {"exporter": best.exporter, "rejected": rejected, "may_freeze": best.may_freeze} | best.names


def _save_export(
    exporter: str, graph: Graph, settings: Settings, materials: Materials, path: Path
) -> SavedExport:
    """What it returns holds neither the model nor the exporter's copies of the weights."""
    model, sizes = materials.model(), materials.trials(settings.dynamic).sizes
    signature, is_noisy = expected_signature(settings, model), bool(noise_of(model).operators)
    request = Request(
        graph, signature, tuple(sizes[0].inputs.values()), settings.opset, settings.fold_constants
    )
    with exporting(model), plain_draws() if is_noisy else nullcontext():
        made = export(exporter, request, path.parent / "raw")
    declare_outputs(made.model.graph, signature, model, sizes)
    check_header(made.model, settings.opset, signature)
    scrub(made.model, settings.metadata)
    files.save(made.model, path)
    names = names_in(files.load(path), graph.module.model.state_dict())
    return SavedExport(exporter, path, made.may_freeze, names)


def narrow_model_hint(model: ModelRunner) -> str:
    """transformers makes a model in its checkpoint's dtype, without being asked to."""
    for dtype in ("bfloat16", "float16"):
        if getattr(torch, dtype) in model.parameter_dtypes():
            return (
                f"The model itself is in {dtype}: make it in float32 (with transformers, add "
                "`dtype: float32` to `model`), and set `dtype: float16` on the artifact for a smaller file."
            )
    return ""


def _exporters(settings: Settings) -> list[str]:
    if settings.exporter != "auto":
        return [settings.exporter]
    # TorchScript comes first because it is several times faster, and has every older opset natively.
    return ["torchscript", "dynamo"] if settings.opset <= LAST_TORCHSCRIPT_OPSET else ["dynamo"]


def _judge(
    saved: SavedExport, settings: Settings, materials: Materials, runtime: Runtime
) -> tuple[Difference, Tensors]:
    materials.progress(f"trying {saved.exporter}'s export")
    runtime.check_validity(saved.path)
    cases = materials.trials(settings.dynamic).cases(saved.may_freeze, materials.has_source_weights)
    model = materials.model()
    # With room for both, neither has to be loaded again for the checks. Noise is drawn by the model.
    has_room = (
        not model.session.is_large
        or noise_of(model).is_drawn
        or model.session.has_room_for(loading_bytes(saved.path))
    )
    with (
        model.session.lending() if has_room else nullcontext(),
        running(model, lambda: runtime.open(saved.path, model, remember=True)) as run,
    ):
        worst = measure(run, cases).worst()
    # The sessions of several graphs would add up.
    if not has_room or (model.session.is_large and len(materials.job.spec.graphs) > 1):
        runtime.unload()
    return worst, cases[worst.index][0].inputs


def _no_export(
    settings: Settings, materials: Materials, exports: list[SavedExport], failures: dict[str, str]
) -> str:
    for saved in exports:
        if saved.worst:
            failures[saved.exporter] += (
                f" {locate_divergence(materials.model(), saved.path, saved.worst[1], GOOD)}"
            )
    lines = [f"no right export at opset {settings.opset} could be made."]
    lines += [textwrap.indent(f"{exporter}: {why}".strip(), "  ") for exporter, why in failures.items()]
    if any(saved.may_freeze for saved in exports) and (
        blame := materials.trials(settings.dynamic).probes.blame()
    ):
        lines.append(f"  {blame}")
    if hint := narrow_model_hint(materials.model()):
        lines.append(f"  {hint}")
    elif settings.dynamic:
        lines.append(
            "  If the model fixes a size, as a branch on a shape does, mend it or set `dynamic: false`."
        )
    if settings.exporter != "auto":
        lines.append("  `exporter: auto` would try the other exporter too.")
    return "\n".join(lines)
