"""Choosing an export: under `exporter: auto`, the other exporter is tried when the first one fails.

Exports are judged in the model's own precision, against the model that has the same weights. The key `check`
has no part in that, since it must not change the bytes.
"""

import math
import sys
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import torch

from weightsmith.checks import outliers
from weightsmith.checks.cases import Cases
from weightsmith.checks.compare import Difference
from weightsmith.checks.hints import probe_remedy
from weightsmith.checks.measures import measure
from weightsmith.checks.random_ops import random_ops_of
from weightsmith.checks.verdicts import DEFAULT_TOLERANCES
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.cleanup import scrub
from weightsmith.formats.onnx.divergence import locate_divergence
from weightsmith.formats.onnx.exporters import (
    DYNAMO_OPSET,
    LAST_TORCHSCRIPT_OPSET,
    ExportRequest,
    run_exporter,
)
from weightsmith.formats.onnx.failures import ToolFailure, explaining_exporter
from weightsmith.formats.onnx.layers import state_dict_names
from weightsmith.formats.onnx.options import OnnxSettings
from weightsmith.formats.onnx.plain_weights import with_plain_weights
from weightsmith.formats.onnx.random_decompositions import decomposing_random_ops
from weightsmith.formats.onnx.read_back import check_opset_and_signature
from weightsmith.formats.onnx.runtime import Runtime, loading_bytes
from weightsmith.formats.onnx.signature import declare_outputs, expected_signature
from weightsmith.formats.onnx.spectrograms import has_spectrograms
from weightsmith.formats.runtime.export import GOOD_ENOUGH_FOR_LOSSY, Exportable, exporting
from weightsmith.formats.runtime.runner import running
from weightsmith.models.analysis.control_flow import observe
from weightsmith.models.graph import ports
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner

# An export whose error is within this is taken without trying the other exporter.
_TOLERANCE = DEFAULT_TOLERANCES["float32"]


@dataclass(frozen=True)
class _WorstCase:
    """An export's largest difference from the model, and the case that gave it."""

    difference: Difference
    case: Case
    # Where it is right on the usual cases and wrong on a probe: the code of that finding.
    finding: str = ""


@dataclass
class _Candidate:
    """One exporter's saved file. It holds neither the torch model nor the exporter's copies of weights."""

    exporter: str
    path: Path
    may_freeze: bool
    # The details that lead from its weights to the state dict's names.
    names: Details
    # None if there was no need to judge it.
    worst: _WorstCase | None = None

    @property
    def error(self) -> float:
        return self.worst.difference.error if self.worst else 0.0

    @property
    def rank(self) -> float:
        """Lower is better. One that is wrong only on a probe comes after one that is right everywhere."""
        return _TOLERANCE if self.worst and self.worst.finding else self.error


def choose_export(
    source: Exportable, settings: OnnxSettings, materials: Materials, runtime: Runtime, target: Path
) -> tuple[Path, Details]:
    """The file and the details of the first correct export, or else of the one with the least error.

    Each exporter's file has the name of `target`, and is in a folder of its own beside that.
    """
    newest_opset = onnx.defs.onnx_opset_version()
    if settings.opset > newest_opset:
        raise WeightsmithError(f"opset: onnx {onnx.__version__} has none above {newest_opset}")
    attempts = _ExportAttempts(source, settings, materials, runtime)
    for exporter in attempts.exporters:
        if attempts.try_exporter(exporter, target.parent / exporter / target.name):
            break
        print(f"{materials.job.task}: {exporter}: {attempts.failures[exporter]}", file=sys.stderr)
    best = attempts.best(target.parent)
    details = {"exporter": best.exporter, "rejected": attempts.rejected(best), "may_freeze": best.may_freeze}
    if best.worst and best.worst.finding and best.error > GOOD_ENOUGH_FOR_LOSSY:
        # The check of a lossy file is too loose to see this.
        remedy = probe_remedy(materials.test_inputs(settings.dynamic), best.may_freeze, best.worst.case)
        materials.warn(best.worst.finding, f"{best.worst.difference.describe(_TOLERANCE)} {remedy}")
    elif best.rank > GOOD_ENOUGH_FOR_LOSSY:
        details["wrong_outputs"] = True
    return best.path, details | best.names


def low_precision_hint(model: ModelRunner) -> str:
    """Advice for a model in 16 bits, or else nothing. transformers takes the checkpoint's dtype unasked."""
    for dtype in ("bfloat16", "float16"):
        if getattr(torch, dtype) in model.parameter_dtypes():
            return (
                f"The model itself is in {dtype}: make it in float32 (with transformers, add "
                "`dtype: float32` to `model`), and set `dtype: float16` on the artifact for a smaller file."
            )
    return ""


class _ExportAttempts:
    """The exports of one graph so far, and why each has failed."""

    def __init__(
        self, source: Exportable, settings: OnnxSettings, materials: Materials, runtime: Runtime
    ) -> None:
        self._source = source
        self._settings = settings
        self._materials = materials
        self._runtime = runtime
        self._candidates: list[_Candidate] = []
        self.failures: dict[str, str] = {}
        self._remedies_in_code: list[str] = []
        self.exporters = _exporters_to_try(settings)
        # In any other case, the artifact's own check is enough to find a wrong export.
        self._must_judge = (
            bool(low_precision_hint(materials.model())) or len(self.exporters) > 1 or settings.is_lossy
        )

    def try_exporter(self, exporter: str, path: Path) -> bool:
        """Export to `path`, and return whether the result is good enough to stop at."""
        self._materials.progress(f"exporting with {exporter}")
        try:
            candidate = self._export(exporter, path)
            if self._must_judge:
                candidate.worst = self._judge(candidate)
        except ToolFailure as failure:
            self.failures[exporter] = failure.cause
            if failure.remedy and failure.remedy not in self._remedies_in_code:
                self._remedies_in_code.append(failure.remedy)
            return False
        except CheckError as error:
            self.failures[exporter] = str(error)
            return False
        self._candidates.append(candidate)
        if candidate.worst is None or candidate.error <= _TOLERANCE:
            return True
        self.failures[exporter] = candidate.worst.difference.describe(_TOLERANCE)
        return False

    def best(self, folder: Path) -> _Candidate:
        """The export with the least error. Raises CheckError if none is of any use.

        It then tries other settings in `folder`, to name one that helps.
        """
        limit = GOOD_ENOUGH_FOR_LOSSY if self._settings.is_lossy else math.inf
        usable = [candidate for candidate in self._candidates if candidate.rank < limit]
        if not usable:
            raise CheckError(self._describe_failures(folder))
        return min(usable, key=lambda candidate: candidate.rank)

    def rejected(self, best: _Candidate) -> dict[str, str]:
        """For the manifest: why each other exporter that was tried was not taken."""
        reasons = dict.fromkeys(self.failures, "no valid export")
        for candidate in self._candidates:
            reasons[candidate.exporter] = "wrong outputs"
        del reasons[best.exporter]
        return reasons

    def _export(self, exporter: str, path: Path) -> _Candidate:
        settings = self._settings
        model = self._source.model
        graph = self._source.graph()
        inputs = self._materials.test_inputs(settings.dynamic)
        signature = expected_signature(settings, model)
        has_random_ops = bool(random_ops_of(model).operators)
        first_inputs = tuple(inputs.sizes[0].inputs.values())
        request = ExportRequest(
            graph, signature, first_inputs, settings.opset, settings.fold_constants, has_spectrograms(model)
        )
        with ExitStack() as changes:
            folded = changes.enter_context(with_plain_weights(model)) if settings.fold_constants else {}
            state = graph.module.model.state_dict()
            changes.enter_context(exporting(model))
            changes.enter_context(explaining_exporter(model.module))
            if has_random_ops:
                changes.enter_context(decomposing_random_ops())
            exported = run_exporter(exporter, request, path.parent / "raw")
        declare_outputs(exported.model.graph, signature, model, inputs.sizes, inputs.other_sizes.all)
        check_opset_and_signature(exported.model, settings.opset, signature)
        scrub(exported.model, settings.metadata)
        files.save(exported.model, path)
        names = state_dict_names(files.load(path), state, folded)
        # The exporter doesn't report a Python value that torch's own code makes, as for `0 in tokens`.
        may_freeze = exported.may_freeze or bool(observe(model, model.example(), traced=False).outcomes)
        return _Candidate(exporter, path, may_freeze, names)

    def _judge(self, candidate: _Candidate) -> _WorstCase:
        """Run the export against the model. Raises CheckError if it is invalid or can't be loaded."""
        model = self._source.model
        self._materials.progress(f"trying {candidate.exporter}'s export")
        self._runtime.check_validity(candidate.path)
        inputs = self._materials.test_inputs(self._settings.dynamic)
        cases = Cases(model, inputs.varied, inputs.all(at_other_sizes=True, with_probes=candidate.may_freeze))

        # With room for both the model and the session, neither has to be loaded again for the checks.
        has_room = _can_stay_loaded(model, candidate.path)
        # The sessions of several large graphs would add up.
        has_several_large_graphs = model.session.is_large and len(self._materials.job.spec.graphs) > 1
        keep_session = has_room and not has_several_large_graphs
        with ExitStack() as stack:
            if has_room:
                stack.enter_context(model.instance.pinned())
            run = stack.enter_context(
                running(model, lambda: self._runtime.open(candidate.path, model, keep_session))
            )
            measured = measure(run, cases)
        worst, on_probes = measured.worst(), measured.worst_probe()
        if worst.error <= _TOLERANCE and on_probes.error > outliers.FACTOR * _TOLERANCE:
            case, _ = cases[on_probes.index]
            return _WorstCase(on_probes, case, case.finding)
        return _WorstCase(worst, cases[worst.index][0])

    def _describe_failures(self, folder: Path) -> str:
        settings = self._settings
        reasons = dict(self.failures)
        for candidate in self._candidates:
            if candidate.worst:
                place = locate_divergence(
                    self._source.model, candidate.path, candidate.worst.case.inputs, _TOLERANCE
                )
                reasons[candidate.exporter] += f" {place}"
        lines = [f"{exporter}: {reason}".strip() for exporter, reason in reasons.items()]
        lines += self._remedies(folder)
        heading = f"no right export at opset {settings.opset} could be made."
        return "\n".join([heading, textwrap.indent("\n".join(lines), "  ")])

    def _remedies(self, folder: Path) -> list[str]:
        if hint := low_precision_hint(self._materials.model()):
            return [hint]
        if any(port.dtype.startswith("complex") for port in (*self._source.inputs, *self._source.outputs)):
            return ["ONNX files take and give no complex tensors: pass them as `torch.view_as_real` does."]
        remedies = list(self._remedies_in_code)
        if any(candidate.may_freeze for candidate in self._candidates):
            frozen_branch = self._materials.test_inputs(self._settings.dynamic).probes.blame()
            if frozen_branch:
                remedies.append(frozen_branch)

        alternatives = self._alternatives()
        if self._source.model.session.is_large and alternatives:
            # Each further export would take minutes.
            remedies.append(f"Try {' or '.join(alternatives)}.")
        else:
            for index, (key, attempts) in enumerate(alternatives.items()):
                if attempts._succeed(folder / f"alternative_{index}"):
                    return [*remedies, f"With {key}, the export is right."]
        return remedies or [
            "Compute that step with other operators, or leave it out of the graph with `call` or `outputs`."
        ]

    def _alternatives(self) -> dict[str, "_ExportAttempts"]:
        """The keys that may help, each with the exports that it leads to."""
        source, settings = self._source, self._settings
        changed = {}
        if others := [each for each in _exporters_for(settings.opset) if each not in self.exporters]:
            changed[f"`exporter: {others[0]}`"] = source, replace(settings, exporter=others[0])
        if settings.opset < LAST_TORCHSCRIPT_OPSET:
            opset = DYNAMO_OPSET if settings.opset < DYNAMO_OPSET else LAST_TORCHSCRIPT_OPSET
            changed[f"`opset: {opset}`"] = source, replace(settings, opset=opset)
        if settings.dynamic:
            inputs, outputs = ports(source.model, ())
            example = tuple(source.model.example().inputs.values())
            fixed = replace(source, inputs=inputs, outputs=outputs, example=example, size_ranges={})
            changed["`dynamic: false`"] = fixed, replace(settings, dynamic=[])
        return {key: _ExportAttempts(*pair, self._materials, self._runtime) for key, pair in changed.items()}

    def _succeed(self, folder: Path) -> bool:
        """Whether any exporter gives the right outputs."""
        self._must_judge = True
        return any(self.try_exporter(each, folder / each / "model.onnx") for each in self.exporters)


def _exporters_to_try(settings: OnnxSettings) -> list[str]:
    if settings.exporter != "auto":
        return [settings.exporter]
    return _exporters_for(settings.opset)


def _exporters_for(opset: int) -> list[str]:
    if opset > LAST_TORCHSCRIPT_OPSET:
        return ["dynamo"]
    # TorchScript comes first because it is several times faster, and has every older opset natively.
    return ["torchscript", "dynamo"]


def _can_stay_loaded(model: ModelRunner, path: Path) -> bool:
    """Whether the torch model stays in memory while onnxruntime runs the file."""
    if not model.session.is_large:
        return True
    # The model must run beside the file, to draw the numbers that are replayed.
    if random_ops_of(model).is_drawn:
        return True
    return model.session.has_room_for(loading_bytes(path))
