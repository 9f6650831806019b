"""A script's exports as artifacts. If it wrote no file, its runs of a model give half and ONNX."""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import listing
from weightsmith.recipes.catalog import plain_name
from weightsmith.record.draft import MISSING, Artifact, Draft, Drafts, InexpressibleError, Mark
from weightsmith.record.events import Export, Recording, Run
from weightsmith.record.history import Histories, History, unwrapped
from weightsmith.record.matching import globs_for
from weightsmith.record.samples import Samples
from weightsmith.record.signatures import Describer, Signature
from weightsmith.record.snapshots import Snapshot, joined
from weightsmith.record.steps import replaced_forward

# More calls of a model's parts than this are its layers, and not its graphs.
_MOST_GRAPHS = 3
_HALVES = (torch.float16, torch.bfloat16)
# The arguments of `torch.onnx.export` that change the file and have no key, with their defaults.
_WITHOUT_KEY = {
    "export_params": True,
    "training": torch.onnx.TrainingMode.EVAL,
    "operator_export_type": torch.onnx.OperatorExportTypes.ONNX,
    "custom_opsets": None,
    "custom_translation_table": None,
}


@dataclasses.dataclass
class Graphs:
    recording: Recording
    histories: Histories
    samples: Samples
    drafts: Drafts
    # Takes what the script exported and never saved.
    scratch: Path

    def add_exports(self) -> None:
        exports = self.recording.exports
        last = {export.file: export for export in exports}
        for export in exports:
            is_overwritten = export.file is not None and export.products is not last[export.file].products
            if not is_overwritten and (export.file or not export.is_intermediate):
                self._add_export(export)

    def add_runs(self, with_artifacts: bool) -> None:
        """Without artifacts of their own, the runs can still check the script's weights files."""
        lasts = [[run for run in runs if run.state][-1] for runs in self._runs.values()]
        histories = {last: self.histories.of(last.state, last.time) for last in lasts if last.state}
        loaded = {history.label for history in histories.values() if history.is_loaded}
        for last, history in sorted(histories.items(), key=lambda item: not item[1].is_loaded):
            # A second model of the same class that gets no weights is there to be counted or timed.
            if not history.is_loaded and history.label in loaded:
                continue
            if not (with_artifacts or history.is_complete):
                continue
            draft = self.drafts.with_keys(history.keys, history.label, history.marks)
            if with_artifacts:
                self._add_half_and_onnx(draft, history, last)
            elif draft.signature is None:
                with contextlib.suppress(InexpressibleError):
                    draft.signature = self._signature_of_runs(history, last).keys

    @cached_property
    def _runs(self) -> dict[tuple[int, str], list[Run]]:
        """The runs of each module's methods. Those of a traced module count for the one that was traced."""
        groups = defaultdict(list)
        for run in self.recording.runs:
            export = self.recording.export_of(run.module)
            if export and (traced := export.run):
                method = run.method or traced.method
                run = dataclasses.replace(
                    run, module=traced.module, method=method, state=traced.state, time=traced.time
                )
            if not isinstance(run.module, torch.jit.ScriptModule | torch.fx.GraphModule):
                groups[id(unwrapped(run.module)), run.method].append(run)
        return {key: runs for key, runs in groups.items() if any(run.state for run in runs)}

    def _runs_like(self, run: Run) -> list[Run]:
        return self._runs.get((id(unwrapped(run.module)), run.method), [])

    def _add_export(self, export: Export) -> None:
        run = export.run
        if run is None or run.state is None:
            text = f"the export at {export.site} is of a function. Put that in a module's `forward`."
            self.drafts.first().marks.append(Mark("TODO", "artifacts", text))
            return
        history = self.histories.of(run.state, run.time)
        draft = self.drafts.with_keys(history.keys, history.label, history.marks)
        # The older ONNX exporter puts the model in eval mode by itself.
        if export.options.get("dynamo", True):
            draft.marks += _training_marks(run)
        keys = {"format": export.format} | cast_keys(history, run.state)
        keys |= {key: export.options[key] for key in ("method", "freeze") if key in export.options}
        artifact = draft.add_artifact(export.format, keys, export.file)
        artifact.script_file = export.file or self._saved_for_comparing(export)
        artifact.is_edited = (
            bool(export.file)
            and self.recording.written_files.get(export.file or Path(), 0) > export.written_at
        )
        if export.options.get("keeps_methods"):
            artifact.script_method = run.method or "forward"
        with _describing_inputs(draft, artifact):
            _set_signature(draft, artifact, self._signature_of_export(history, export, run))
        if export.format == "onnx":
            _add_onnx_options(draft, artifact, export)

    def _signature_of_export(self, history: History, export: Export, run: Run) -> Signature:
        if export.options.get("method") != "script":
            return self._describer(history, run).of_export(export, self._runs_like(run))
        for other in self.recording.exports:
            if (
                other.run
                and other.run.module is run.module
                and other.run.args + tuple(other.run.kwargs)
                and not other.run.method
            ):
                signature = self._describer(history, run).of_export(other, self._runs_like(run))
                return dataclasses.replace(signature, input_names=[], mistakes=[])
        if not self._runs_like(run):
            raise InexpressibleError(
                f"torch.jit.script at {export.site} takes no example, and the script never runs the model"
            )
        return self._signature_of_runs(history, run)

    def _signature_of_runs(self, history: History, last: Run) -> Signature:
        # A script may try the model before it loads or changes it, so the last state counts.
        assert last.state is not None
        since = self.histories.timelines.last_change(last.state, last.time)
        runs = [run for run in self._runs_like(last) if run.time >= since] or self._runs_like(last)
        return self._describer(history, last).of_runs(runs)

    def _describer(self, history: History, run: Run) -> Describer:
        is_halved = run.state is not None and bool(cast_keys(history, run.state))
        return Describer(self.samples, _call(history, run), is_halved)

    def _saved_for_comparing(self, export: Export) -> Path | None:
        file = self.scratch / f"unsaved-{self.recording.exports.index(export)}.{export.format}"
        # What can't be saved is not compared. The build still holds the artifact to the model.
        with contextlib.suppress(Exception):
            if export.format == "pt2":
                torch.export.save(export.products[-1], file)
            else:
                export.products[-1].save(str(file))
            return file
        return None

    def _add_half_and_onnx(self, draft: Draft, history: History, last: Run) -> None:
        draft.marks += _training_marks(last)
        graphs = [each for each in draft.artifacts if each.keys["format"] == "onnx"]
        if len(graphs) == _MOST_GRAPHS:
            text = f"the script calls over {_MOST_GRAPHS} parts of the model. List yours under `graphs`."
            draft.marks.append(Mark("TODO", "artifacts", text))
            return
        name = "onnx"
        if graphs:
            name = plain_name(_call(history, last))
        else:
            draft.add_artifact("half", {"format": "torch", "dtype": "float16"})
        artifact = draft.add_artifact(name, {"format": "onnx"})
        with _describing_inputs(draft, artifact):
            _set_signature(draft, artifact, self._signature_of_runs(history, last))


def cast_keys(history: History, state: Snapshot) -> dict[str, Any]:
    """The artifact's keys for a model that the script has halved."""
    made = {each.dtype for each in history.made.tensors.values()}
    floats = {
        joined(history.path, name): each.dtype
        for name, each in state.tensors.items()
        if each.dtype.is_floating_point
    }
    halves = Counter(dtype for dtype in floats.values() if dtype in _HALVES and dtype not in made)
    if not halves:
        return {}
    dtype = halves.most_common(1)[0][0]
    keys: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch.")}
    if spared := [name for name in floats if floats[name] != dtype]:
        keys["keep_dtype"] = globs_for(spared, floats)
    return keys


def _call(history: History, run: Run) -> str:
    return joined(history.path, run.method or replaced_forward(run.module))


def _set_signature(draft: Draft, artifact: Artifact, signature: Signature) -> None:
    artifact.signature = signature.keys
    artifact.examples = signature.examples
    if signature.input_names:
        artifact.keys["input_names"] = signature.input_names
    draft.marks += [Mark("MISTAKE", "artifacts", text) for text in signature.mistakes]
    if signature.varying:
        text = (
            f"the script's calls differ in {listing(signature.varying)}, and the graph has one value built "
            "in. To keep it free, make it a tensor."
        )
        draft.marks.append(Mark("NOTE", "inputs", text))


def _add_onnx_options(draft: Draft, artifact: Artifact, export: Export) -> None:
    """The opset and the outputs' names are provisional, until the script's file has been read."""
    options = export.options
    artifact.keys["opset"] = options.get("opset_version")
    artifact.keys["output_names"] = list(options.get("output_names") or ())
    if not options.get("do_constant_folding", True):
        artifact.keys["fold_constants"] = False
    for name, default in _WITHOUT_KEY.items():
        if options.get(name, default) not in (default, None, {}):
            text = f"the export at {export.site} sets {name}, for which a recipe has no key."
            draft.marks.append(Mark("TODO", "artifacts", text))


@contextlib.contextmanager
def _describing_inputs(draft: Draft, artifact: Artifact) -> Iterator[None]:
    """If the block can't describe the artifact's call, the recipe's `inputs` are left to the user."""
    try:
        yield
    except InexpressibleError as error:
        artifact.signature = {"inputs": MISSING}
        draft.marks.append(Mark("TODO", "inputs", f"{error}. Describe the inputs here."))


def _training_marks(run: Run) -> list[Mark]:
    if not (run.state and run.state.training):
        return []
    text = (
        f"the model is in training mode at {run.site}, which changes what its layers compute "
        f"({listing(run.state.training, 3)}). The recipe calls eval()."
    )
    return [Mark("MISTAKE", "model", text)]
