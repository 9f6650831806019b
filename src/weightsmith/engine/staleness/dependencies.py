"""The facts that a job's recipe declares: its options, files, libraries and tensors.

Build facts decide the artifact's bytes, and check facts add what only the checks use. Each file is stamped
before it is read. The tensors' digests are kept apart from the other facts, since they take a read of the
whole checkpoint.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from weightsmith.engine.inputs import InputStamps, JobInputs
from weightsmith.engine.run.execute import dropped_by
from weightsmith.engine.sources.opening import missing_file
from weightsmith.engine.staleness.renaming import CHECKPOINT_NAME
from weightsmith.errors import WeightsmithError
from weightsmith.models.hyperparameters import saved_settings
from weightsmith.models.pickled_model import attributes_digest, pickled_model
from weightsmith.models.saved_arguments import as_json, with_saved_arguments
from weightsmith.pipeline.source_findings import inherited_failures, source_findings
from weightsmith.schema.artifact import SIGNATURE_KEYS
from weightsmith.schema.model import (
    MODEL_KEYS,
    RUN_KEYS,
    ModelSpec,
    Outputs,
    only_sets_tolerances,
    with_tolerances,
)
from weightsmith.schema.source import Source
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand, portable_path
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.stamps import stable_stamp
from weightsmith.tensors.digests import tensor_digests, weights_digest
from weightsmith.tensors.weights import Weights
from weightsmith.tracking.facts import Facts, Observer, digest_at
from weightsmith.tracking.hooks.file_state import log_of

# These keys are covered by other facts: the job's file, its parent's digest, and its merged inputs.
_INDIRECT_OPTIONS = ("from", "file", "check", *SIGNATURE_KEYS)
# A record keeps this much of each tensor's digest, which is enough to count the tensors that changed.
_SHORT_DIGEST = 12


class _HashedWeights(NamedTuple):
    digest: str
    short_digests: dict[str, str]


class Dependencies:
    """One job's declared facts. Each group is collected when it is first asked for, and only once."""

    def __init__(self, inputs: JobInputs) -> None:
        self._inputs = inputs
        self._plan = inputs.plan
        self._stamps = InputStamps()
        self._build: Facts | None = None
        self._check: Facts | None = None
        self._hashed: dict[str, _HashedWeights] = {}

    def build_facts_without_tensors(self) -> Facts:
        """The build facts that take no read of the tensors. If no earlier result has them, none fits."""
        return self._collect_build()

    def build_facts(self) -> Facts:
        """All the build facts. This reads the tensors, unless writing the artifact has hashed them."""
        plan = self._plan
        materials = self._inputs.artifact.materials
        facts = dict(self._collect_build())
        if plan.streams_source:
            facts |= self._tensors_fact("tensors:used", materials.selected())
        if plan.loads_source and plan.uses_model and plan.uses_inputs:
            facts |= self._tensors_fact("tensors:source", materials.source().weights)
        return facts

    def check_facts_without_tensors(self) -> Facts:
        """The check facts that take no read of the tensors."""
        return self._collect_check()

    def check_facts(self) -> Facts:
        """All the check facts. This reads the tensors if the job loads the source model."""
        facts = dict(self._collect_check())
        if self._plan.loads_source:
            facts |= self._tensors_fact("tensors:source", self._inputs.artifact.materials.source().weights)
        return facts

    def tensor_digests(self) -> dict[str, str]:
        """A short digest of each tensor that `build_facts` and `check_facts` have hashed, by name."""
        digests: dict[str, str] = {}
        for hashed in self._hashed.values():
            digests |= hashed.short_digests
        return digests

    def stamp_inputs(self) -> InputStamps:
        """Open and stamp all that the job is declared to read. No tensor is read."""
        self._collect_build()
        self._collect_check()
        return self.stamps_so_far()

    def stamps_so_far(self) -> InputStamps:
        """The stamps that have been taken already. This opens nothing, so it is safe after a failure."""
        return self._inputs.stamps().merged(self._stamps)

    def _collect_build(self) -> Facts:
        if self._build is None:
            self._build = _collect_build_facts(self._inputs, self._stamps)
        return self._build

    def _collect_check(self) -> Facts:
        if self._check is None:
            self._check = _collect_check_facts(self._inputs, self._stamps)
        return self._check

    def _tensors_fact(self, key: str, weights: Weights) -> Facts:
        if key not in self._hashed:
            self._inputs.show("hashing")
            digests = tensor_digests(weights, self._inputs.threads)
            short_digests = {name: digest[:_SHORT_DIGEST] for name, digest in digests.items()}
            self._hashed[key] = _HashedWeights(weights_digest(weights, digests), short_digests)
        return {key: self._hashed[key].digest}


def _collect_build_facts(inputs: JobInputs, stamps: InputStamps) -> Facts:
    """The facts that decide the bytes, short of the tensors' content."""
    plan = inputs.plan
    job = plan.job
    format_ = inputs.artifact.format
    materials = inputs.artifact.materials
    collector = _Collector(inputs, stamps)

    collector.facts["option:file"] = json.dumps(job.file)
    indirect = (*_INDIRECT_OPTIONS, *format_.check_keys)
    collector.add_options({key: value for key, value in job.options.items() if key not in indirect})
    collector.add_recipe(with_model=plan.uses_model, with_inputs=plan.uses_inputs)
    if plan.uses_kind:
        collector.add_kind(with_inputs=plan.uses_inputs)
    collector.add_files(plan.build_files)
    collector.facts |= plan.build_tools
    collector.add_parent()

    if plan.streams_source or plan.loads_source:
        # Loaded here, so that a mistake in the source is reported before any worker starts.
        materials.source()
    if plan.uses_weights and isinstance(job.spec.source, Source) and job.spec.source.mask:
        # A mask counts even if it changes no tensor, since the details then report the sparsity.
        collector.facts["other:source.mask"] = "set"
    if plan.uses_source_file:
        collector.add_checkpoint_files()

    for name, path in format_.implied_files(inputs.folders.root).items():
        collector.add_program(f"file:{name}", path)
    for name, digest in format_.fingerprint(materials).items():
        collector.facts[f"other:{name}"] = str(digest)
    return collector.facts


def _collect_check_facts(inputs: JobInputs, stamps: InputStamps) -> Facts:
    """The facts that only the checks use, short of the tensors' content."""
    plan = inputs.plan
    job = plan.job
    artifact = inputs.artifact
    collector = _Collector(inputs, stamps)

    collector.add_options({"check": job.options["check"]})
    own_outputs = artifact.format.options.outputs
    if tolerances := job.spec.tolerances | replace(job.spec, outputs=own_outputs or (), graphs={}).tolerances:
        collector.add_options({"the outputs' tolerance": tolerances})
    collector.facts |= plan.check_tools
    if plan.compares:
        # Which GPU it is changes nothing.
        collector.add_options({"project.device": inputs.device.partition(":")[0]})
    collector.add_options({f"its {key}": job.options[key] for key in artifact.format.check_keys})
    collector.add_recipe(with_model=plan.compares, with_inputs=plan.compares)
    collector.add_files(plan.check_files)
    if plan.compares and job.spec.kind:
        collector.add_kind(with_inputs=True)
    if plan.compares and plan.loads_source and job.spec.model is not None:
        settings = saved_settings(artifact.materials.source().checkpoint)
        collector.facts["other:the checkpoint's saved settings"] = digest_json(settings)
        if pickled := pickled_model(artifact.materials.source()):
            collector.facts["other:the pickled module's attributes"] = attributes_digest(pickled.value)
    for name, path in artifact.format.implied_check_files(inputs.folders.root).items():
        collector.add_program(f"other:{name}", path)
    if job.options["check"].get("accuracy_drop") is not None:
        collector.add_options({"labels": job.spec.labels})

    if job.parent:
        # The default tolerance follows from what was done to the weights on their way here.
        precision = [artifact.format.is_lossy(), sorted(job.precisions)]
        collector.facts["other:the precision it starts from"] = digest_json(precision)
    if plan.streams_source:
        collector.facts["other:what is dropped"] = digest_json(dropped_by(artifact))
    if findings := source_findings(artifact):
        collector.facts["other:what is known about the source"] = digest_json(list(map(str, findings)))
    if failures := inherited_failures(artifact):
        collector.facts["other:an accepted failure"] = digest_json(list(map(str, failures)))
    return collector.facts


def _without_tolerances(spec: ModelSpec) -> ModelSpec:
    """The spec without its outputs' tolerances, which decide no bytes."""
    if spec.kind and only_sets_tolerances(spec.outputs) and not (spec.call or spec.inputs):
        return replace(spec, outputs=())

    def stripped(outputs: Outputs) -> Outputs:
        # To a kind, a list of names means something else than a mapping.
        if spec.kind and not isinstance(outputs, dict):
            return outputs
        return with_tolerances(outputs, dict.fromkeys(outputs))

    graphs = {name: replace(graph, outputs=stripped(graph.outputs)) for name, graph in spec.graphs.items()}
    return replace(spec, outputs=stripped(spec.outputs), graphs=graphs)


class _Collector:
    """Gathers one group of facts, and stamps each file before reading it.

    The caller owns `stamps`, so that after a failure it can tell whether a file was being written.
    """

    def __init__(self, inputs: JobInputs, stamps: InputStamps) -> None:
        self.facts: Facts = {}
        self._stamps = stamps
        self._inputs = inputs
        self._job = inputs.plan.job
        self._root = inputs.folders.root
        self._secrets = Secrets(self._job)

    def add_options(self, options: dict[str, Any]) -> None:
        """Add keys of the recipe. Facts reach the shared cache and the terminal, so secrets are hashed."""
        for key, value in self._secrets.with_placeholders(options).items():
            shown = json.dumps(self._secrets.hide_in(value))
            self.facts[f"option:{key}"] = shown
            if shown != json.dumps(value):
                self.facts[f"other:a URL in {key}"] = digest_json(value)

    def add_recipe(self, with_model: bool, with_inputs: bool) -> None:
        """Add the recipe's keys that make the model, those that call it, or both."""
        if not (with_model or with_inputs):
            return
        spec = msgspec.to_builtins(_without_tolerances(self._job.spec))
        materials = self._inputs.artifact.materials
        values: dict[str, Any] = {}
        if with_model:
            values |= {key: spec[key] for key in MODEL_KEYS}
            for key in ("model", "prepare"):
                value = with_saved_arguments(spec[key], lambda: materials.source().checkpoint, key)
                values[key] = as_json(value)
        if with_inputs:
            values |= {key: spec[key] for key in RUN_KEYS}
        values["project.code"] = self._inputs.folders.import_roots
        if with_model and spec["source"] == "model":
            values["source"] = "model"
        self.add_options(values)

    def add_kind(self, with_inputs: bool) -> None:
        """Add the kind's options and files. The files count by their content, wherever they come from."""
        file_digests = {name: self._digest(file) for name, file in self._inputs.kind_files().items()}
        kind = self._inputs.kind()
        options = msgspec.to_builtins(kind.options)
        values = {"kind": {key: value for key, value in options.items() if key != "files"}}
        if with_inputs:
            values["samples"] = msgspec.to_builtins(self._job.spec.samples)
            # The artifact's own inputs are merged in only once the model is loaded.
            values["artifact"] = {key: self._job.options[key] for key in SIGNATURE_KEYS}
            if only_sets_tolerances(self._inputs.artifact.format.options.outputs):
                values["artifact"]["outputs"] = None
        self.add_options(values)
        self.facts |= {f"other:{name}": digest_json(value) for name, value in kind.facts().items()}
        self.facts |= {f"other:{name}": digest for name, digest in file_digests.items()}

    def add_files(self, patterns: list[str]) -> None:
        """Add the files that these paths and globs stand for."""
        for pattern in patterns:
            files = self._expand(pattern)
            if files != [pattern]:
                self._stamps.globs.setdefault(pattern, files)
            for file in files:
                self.facts[f"file:{file}"] = self._digest(file)
            for file in files:
                self._add_database_log(file)

    def add_parent(self) -> None:
        """Add the files and details of the artifact that the job is made from, if there is one."""
        parent = self._job.parent
        record = self._inputs.needed.parent_record
        if parent is None or record is None:
            return
        format_ = self._inputs.artifact.format
        files = [(file.path, file.blake3) for file in record.entry.files]
        if len(files) == 1 or format_.is_renamable:
            # Only the part of the parent's name that the format looks at counts.
            name = format_.layout().significant_name(parent.file)
            files = [(path.replace(parent.file, name, 1), digest) for path, digest in files]
        self.facts["parent:"] = digest_json([files, record.entry.details])

    def add_checkpoint_files(self) -> None:
        """Add the checkpoint's bytes, for a format that takes it as a file."""
        source = self._inputs.source()
        names = {file: file.name for file in source.files}
        if source.main in names:
            names[source.main] = self._inputs.artifact.format.layout().significant_name(source.main.name)
            self.facts[CHECKPOINT_NAME] = source.main.name
        digests = [(name, self._digest(file)) for file, name in names.items()]
        self.facts["other:the checkpoint"] = digest_json(digests)

    def add_program(self, key: str, path: Path | None) -> None:
        """Add a file that the format has looked up by itself, such as a program on PATH."""
        self._stamps.ambient["env:PATH"] = self._observe("env:PATH")
        if path is not None:
            self.facts[key] = self._digest(path)
            return
        self.facts[key] = "absent"
        # Installing a program changes a folder of PATH.
        for folder in filter(os.path.isabs, os.get_exec_path()):
            self._stamps.other_paths.setdefault(folder, stable_stamp(folder))

    def _add_database_log(self, file: str) -> None:
        """Add the write-ahead log of a database, which holds its latest rows."""
        if log := log_of(str(self._root / file)):
            name = portable_path(Path(log), self._root)
            self._stamps.other_paths.setdefault(name, stable_stamp(log))
            self.facts[f"log:{name}"] = self._observe(f"log:{name}")

    def _expand(self, pattern: str) -> list[str]:
        """The files that a path or glob stands for. Only a folder may have none."""
        files = expand(pattern, self._root, self._inputs.folders.outputs)
        if not files and any(character in pattern for character in "*?["):
            raise WeightsmithError(
                f"'{pattern}' matches no file. Paths are relative to the folder of dodo.py."
            )
        if not files and not (self._root / pattern).is_dir():
            raise missing_file("", pattern, self._root)
        for file in files:
            if file != file.encode(errors="replace").decode():
                raise WeightsmithError(f"'{pattern}' matches {file!a}, whose name is not UTF-8. Rename it.")
        return files

    def _digest(self, file: str | Path) -> str | None:
        """Stamp a file, and return the digest of its content. None if there is no such file."""
        path = self._root / file
        name = portable_path(path, self._root)
        if name not in self._stamps.files:
            self._stamps.files[name] = stable_stamp(path)
        stamp = self._stamps.files[name]
        if stamp is None or not path.is_file():
            return None
        return digest_at(path, stamp)

    def _observe(self, key: str) -> str | None:
        return Observer(self._root, self._inputs.folders.outputs).observe(key)
