"""From a recording to drafts: one recipe for each model, and one artifact for each file."""

import mimetypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.record.draft import MISSING, Draft, Drafts, InexpressibleError, Mark, Recorded
from weightsmith.record.events import Call, Export, Recording, Run, Save, Site
from weightsmith.record.expressions import assignments_around
from weightsmith.record.graphs import Graphs, cast_keys
from weightsmith.record.history import Histories, History
from weightsmith.record.matching import StateDict, best_matches, state_dicts
from weightsmith.record.origins import Origins, read_origins
from weightsmith.record.samples import Samples
from weightsmith.record.saved_files import SavedFile, describe_save
from weightsmith.record.script_code import ScriptCode
from weightsmith.record.snapshots import Snapshot
from weightsmith.storage.paths import is_inside, portable_path
from weightsmith.tracking.hooks.origins import is_user_code

_NAMES = {"float16": "half", "bfloat16": "bf16"}


class Recipes:
    def __init__(self, recording: Recording, variables: dict[str, Any], root: Path, name: str) -> None:
        """`variables` are the script's globals."""
        self._recording = recording
        self._root = root
        self._script = ScriptCode(variables, _sites(recording), f"{name.replace('-', '_')}_model")
        self._unreadable: list[Mark] = []
        self._sources = list(self._read_checkpoints())
        checkpoints = {each.checkpoint.path: each.checkpoint for each in self._sources}
        roots = read_origins(recording.read_files, checkpoints.values(), root)
        origins = Origins(roots, assignments_around(_sites(recording)))
        self._histories = Histories(recording, self._sources, origins, self._script, root)
        self._samples = Samples(recording.draws, root, f"samples/{name}")
        first_file = next(iter(recording.checkpoints), None)
        self._drafts = Drafts({"path": portable_path(first_file, root)} if first_file else MISSING)

    def record(self, import_roots: list[str], scratch: Path) -> Recorded:
        recording = self._recording
        graphs = Graphs(recording, self._histories, self._samples, self._drafts, scratch)
        graphs.add_exports()
        saves = {save.file: save for save in recording.saves if save.file and save.file.is_file()}
        weights = {file: found for file in saves if (found := self._weights_in(file))}
        has_written = bool(weights) or any(export.file for export in recording.exports)
        graphs.add_runs(with_artifacts=not has_written)
        for file, found in weights.items():
            self._add_save(saves[file], file, found)
        drafts = self._drafts.with_content()
        if not drafts:
            raise WeightsmithError(
                "the script neither saved nor exported a model, nor ran one on tensors. Only torch.save, "
                "save_file and torch's exporters are seen, and only in the script's own process."
            )
        texts = {text for draft in drafts for is_literal in (False, True) for text in draft.texts(is_literal)}
        files = self._used_files(drafts, texts)
        if any(text.startswith((f"{self._script.module}.", f"{self._script.new_module}.")) for text in texts):
            import_roots = list(
                dict.fromkeys([portable_path(self._script.folder, self._root), *import_roots])
            )
        for draft in drafts:
            draft.marks = list(dict.fromkeys([*self._unreadable, *draft.marks]))
        arrays = [file for file in recording.read_files if file.suffix == ".npy" and is_user_code(str(file))]
        others = self._other_files([*weights, *(each.file for each in recording.exports if each.file)])
        return Recorded(drafts, files, import_roots, arrays, others, recording.has_simplified)

    def _read_checkpoints(self) -> Iterator[StateDict]:
        for file, times in self._recording.checkpoints.items():
            if self._recording.written_files.get(file, -1) > times[0]:
                raise WeightsmithError(
                    f"the script replaced {file.name} after loading it, so no recipe can start from what it "
                    "read. Put the original back, and give the script another path to write to."
                )
            try:
                yield from state_dicts(file, times[0])
            except WeightsmithError as error:
                self._unreadable.append(Mark("NOTE", "source", f"{file.name} can't be a source: {error}"))

    def _weights_in(self, file: Path) -> list[StateDict]:
        """A saved file's state dicts, unless it holds only results: no name or value of any model's."""
        try:
            found = state_dicts(file)
        except WeightsmithError:
            return []
        known = {name for state in self._histories.timelines.made_by_script() for name in state.parameters}
        for each in found:
            tensors = each.fingerprints()
            if (
                known & tensors.keys()
                or any("." in name for name in tensors)
                or best_matches(self._sources, tensors)
            ):
                return found
        return []

    def _script_models(self) -> Iterator[tuple[Snapshot, History]]:
        """The models that the script made, as they were at its end. The latest come first."""
        for state in reversed(self._histories.timelines.made_by_script()):
            yield state, self._histories.of(state, self._recording.now())

    def _add_save(self, save: Save, file: Path, saved: list[StateDict]) -> None:
        sources = [each for each in self._sources if each.time < save.time]
        optimizers = [
            call for call in self._recording.calls if isinstance(call.result, torch.optim.Optimizer)
        ]
        try:
            described = describe_save(save, saved, sources, optimizers, self._histories.values)
        except WeightsmithError as error:
            if not self._add_model_state(save, saved):
                text = f"{file.name}, which is saved at {save.site}, has no artifact: {error}."
                self._drafts.first().marks.append(Mark("TODO", "artifacts", text))
            return
        draft = self._draft_with_source(described)
        draft.marks += described.marks
        if described.optimizer:
            try:
                described.keys["envelope"]["optimizer"] = self._optimizer(
                    described.optimizer, described, draft
                )
            except InexpressibleError as error:
                draft.marks.append(Mark("TODO", "artifacts", f"the optimizer's state is left out: {error}."))
        draft.add_artifact(_weights_name(described.keys), described.keys, file)

    def _add_model_state(self, save: Save, saved: list[StateDict]) -> bool:
        """Add a bare state dict that is no checkpoint's, if it is that of a model which is its own source."""
        written = next((each for each in saved if not each.place), None)
        for state, history in self._script_models():
            if not (written and written.holds_just(state.tensors)):
                continue
            draft = self._drafts.with_keys(history.keys, history.label, history.marks)
            if history.steps or (history.source != "model" and history.is_loaded):
                return False
            keys = {"format": save.format} | cast_keys(history, state)
            draft.add_artifact(_weights_name(keys), keys, save.file)
            return True
        return False

    def _draft_with_source(self, described: SavedFile) -> Draft:
        """The recipe with the file's source, and with the model if the script has one for it."""
        source = described.found.source(self._root)
        if draft := self._drafts.with_source(source):
            return draft
        for _, history in self._script_models():
            if history.is_complete and history.is_loaded and history.source == source:
                # A weights file holds the weights as they are loaded.
                keys = {key: value for key, value in history.keys.items() if key != "prepare"}
                return self._drafts.with_keys(keys, history.label, history.marks)
        return self._drafts.with_keys({"source": source}, described.found.state_dict.checkpoint.path.stem, ())

    def _optimizer(self, call: Call, described: SavedFile, draft: Draft) -> dict[str, Any]:
        """The target for a fresh optimizer. The draft gets the model whose parameters that takes."""
        parameters = list(map(id, call.result.param_groups[0]["params"]))
        states = self._histories.timelines.made_by_script()
        state = next((each for each in states if list(map(id, each.module.parameters())) == parameters), None)
        if state is None:
            raise InexpressibleError(f"{call} is not given all the parameters of a model")
        if "model" not in draft.keys:
            draft.keys |= self._histories.of_unloaded(state, described.found).keys
        return self._histories.values.target(call, without=[next(iter(call.arguments))])

    def _used_files(self, drafts: list[Draft], texts: set[str]) -> dict[str, bytes]:
        """The samples and the copied code that the drafts name."""
        files = {path: content for path, content in self._samples.files.items() if path in texts}
        module = self._script.new_module
        if names := sorted({text.split(".")[1] for text in texts if text.startswith(f"{module}.")}):
            files[f"{module}.py"] = self._script.source(names).encode()
            text = (
                f"importing the script would run it or not define all that is needed, so {module}.py has a "
                f"copy of {listing(names, 3)}."
            )
            for draft in drafts:
                draft.marks.append(Mark("NOTE", "model", text))
        return files

    def _other_files(self, known: list[Path]) -> list[Path]:
        """What else the script wrote in the project, apart from pictures, sounds and texts."""
        files = []
        # Native code writes unseen, so the folders that the script is known to use are looked through too.
        folders = {self._root, *(file.parent for file in (*known, *self._recording.checkpoints))}
        nearby = [file for folder in sorted(folders) for file in sorted(folder.glob("*")) if file.is_file()]
        changed = [file for file in nearby if file.stat().st_mtime > self._recording.started_at]
        for file in dict.fromkeys([*self._recording.written_files, *changed]):
            kind = mimetypes.guess_type(file)[0] or ""
            is_result = kind.startswith(("image/", "audio/", "video/", "text/")) or file.suffix in (
                ".log",
                ".pyc",
            )
            # An exporter may write the weights beside the file, under a longer name.
            is_known = str(file).startswith(tuple(map(str, known)))
            if file.is_file() and is_inside(str(file), str(self._root)) and not (is_result or is_known):
                files.append(file)
        return files


def _weights_name(keys: dict[str, Any]) -> str:
    if keys["format"] == "safetensors":
        return "safetensors"
    return _NAMES.get(keys.get("dtype", ""), "weights")


def _sites(recording: Recording) -> list[Site]:
    """Where the script made or used a model."""
    events: list[Call | Run | Export | Save] = [*recording.runs, *recording.exports, *recording.saves]
    events += [call for call in recording.calls if any(state.parameters for state in call.after.values())]
    return [event.site for event in events if event.site]
