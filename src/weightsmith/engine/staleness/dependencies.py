"""Everything that one job depends on, as facts. Each file is stamped before it is read."""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.engine.activity import Activity
from weightsmith.engine.entry import Entry
from weightsmith.engine.facts import (
    CHANGED_PERHAPS_BY_JOB,
    Facts,
    Observer,
    digest_at,
    kind_of,
    name_of,
    path_name,
)
from weightsmith.engine.places import anchor_of, is_utf8
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.run.execute import dropped_by
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource, Sources, missing_file
from weightsmith.engine.staleness.renaming import CHECKPOINT_NAME
from weightsmith.errors import WeightsmithError
from weightsmith.formats.materials import Parent
from weightsmith.formats.registry import format_of
from weightsmith.models.kinds import registry as kinds
from weightsmith.models.kinds.base import KindSource, ModelKind
from weightsmith.models.saved_arguments import as_json, with_saved_arguments
from weightsmith.schema.artifact import SIGNATURE_KEYS
from weightsmith.schema.model import MODEL_KEYS, RUN_KEYS
from weightsmith.schema.source import Source
from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand, portable_path
from weightsmith.storage.secrets import Secrets
from weightsmith.storage.stamps import Stamp, settled_stamp, stamp
from weightsmith.tensors.digests import tensor_digests, weights_digest
from weightsmith.tensors.weights import Weights
from weightsmith.tracking.hooks.companions import log_of

# These keys are covered by other facts: the job's file, its parent's digest, and its merged inputs.
_INDIRECT_OPTIONS = ("from", "file", "check", *SIGNATURE_KEYS)


class Dependencies:
    def __init__(
        self,
        plan: Plan,
        project: Project,
        sources: Sources,
        parent: tuple[Parent, Entry] | None,
        threads: int,
        activity: Activity,
    ) -> None:
        self.plan = plan
        self.stamps: dict[str, Stamp] = {}
        self.globs: dict[str, list[str]] = {}
        # These are not part of the key, but a change here can change which files are.
        self.ambient: Facts = {}
        self.tensor_digests: dict[str, str] = {}
        self.opened: OpenSource | None = None
        self.kind_files: dict[str, Path] = {}
        # The keys of what its last build was seen to use.
        self.expected: tuple[str, ...] = ()
        # False if a file has a name that no snapshot can hold, so that its content is looked at every time.
        self.is_stamped = True
        # The scripts that it runs without `deps` to say what they read.
        self.unseen: list[str] = []
        self.trusts_scripts = plan.job.spec.deps is not None or plan.job.options.get("deps") is not None
        # The names of the paths that have changed each time that the job has run.
        self.self_updating: set[str] = set()
        self._found_stamps: dict[str, Stamp] = {}
        self._observer = Observer(project.root, project.outputs)
        self._root = root = project.root
        self._import_roots, self._outputs, self._sources = (
            project.settings.project.code,
            project.outputs,
            sources,
        )
        self._parent_entry = parent[1] if parent else None
        self._activity = activity
        self._secrets = Secrets(plan.job)
        self.format = format_of(plan.job)
        self.materials = self.format.make_materials(
            root,
            open_source=lambda: self.source().loaded,
            open_session=_no_model,
            parent=parent[0] if parent else None,
            threads=threads,
            source_file=lambda: self.source().main,
            kind=lambda: self.kind,
        )
        has_checkpoint = plan.job.spec.source != "model"
        self._streams_source = has_checkpoint and plan.uses_weights and not parent
        self._loads_source = has_checkpoint and (plan.uses_model or plan.compares)

    def source(self) -> OpenSource:
        if self.opened is None:
            assert isinstance(self.plan.job.spec.source, Source)
            self.opened = self._sources.open(self.plan.job.spec.source, self._activity)
            self.stamps |= self.opened.stamps
            self.globs |= self.opened.globs
        return self.opened

    @cached_property
    def kind(self) -> ModelKind[Any]:
        self._find_kind_files()
        return kinds.kind_of(
            self.plan.job.spec, KindSource(self._root, self.kind_files, self.materials.source)
        )

    @cached_property
    def declared(self) -> Facts:
        """The facts that decide the bytes, short of the tensors' content."""
        plan, job = self.plan, self.plan.job
        facts: Facts = {"option:file": json.dumps(job.file)}
        indirect = (*_INDIRECT_OPTIONS, *self.format.check_keys)
        facts |= self._option_facts({key: value for key, value in job.options.items() if key not in indirect})
        facts |= self._recipe_facts(plan.uses_model, plan.uses_inputs)
        facts |= self._kind_facts(plan.uses_inputs) if plan.uses_kind else {}
        facts |= self._file_facts(plan.build_files) | plan.build_tools
        if self._parent_entry and job.parent:
            files = [(file.path, file.blake3) for file in self._parent_entry.files]
            if len(files) == 1 or self.format.is_renamable:
                seen = self.format.input_name(job.parent.file)
                files = [(path.replace(job.parent.file, seen, 1), digest) for path, digest in files]
            facts["parent:"] = digest_json([files, self._parent_entry.details])
        if self._streams_source or self._loads_source:
            # Opened now, so that a mistake in the source is reported before any worker starts.
            self.materials.source()
        if plan.uses_weights and isinstance(job.spec.source, Source) and job.spec.source.mask:
            # A mask counts even if it changes no tensor, since the details then report the sparsity.
            facts["other:source.mask"] = "set"
        if plan.uses_source_file:
            main = self.source().main
            names = {file: file.name for file in self.source().files}
            if main in names:
                names[main] = self.format.input_name(main.name)
                facts[CHECKPOINT_NAME] = main.name
            facts["other:the checkpoint"] = digest_json(
                [(name, self._digest(str(file))) for file, name in names.items()]
            )
        for name, path in self.format.implied_files(self._root).items():
            facts[f"file:{name}"] = self._digest(str(path))
            self.ambient |= self.observe({"env:PATH": None})
        fingerprint = self.format.fingerprint(self.materials)
        return facts | {f"other:{name}": digest for name, digest in fingerprint.items()}

    @cached_property
    def build(self) -> Facts:
        facts = dict(self.declared)
        if self._streams_source:
            facts["tensors:used"] = self._weights_digest(self.materials.selected())
        if self._loads_source and self.plan.uses_model and self.plan.uses_inputs:
            facts["tensors:source"] = self._weights_digest(self.materials.source().weights)
        return facts

    @cached_property
    def declared_check(self) -> Facts:
        plan = self.plan
        facts = self._option_facts({"check": plan.job.options["check"]}) | plan.check_tools
        facts |= self._option_facts({f"its {key}": plan.job.options[key] for key in self.format.check_keys})
        facts |= self._recipe_facts(plan.compares, plan.compares) | self._file_facts(plan.check_files)
        facts |= self._kind_facts(inputs=True) if plan.compares and plan.job.spec.kind else {}
        for name, path in self.format.implied_check_files(self._root).items():
            facts[f"other:{name}"] = self._digest(str(path)) if path else "absent"
            self.ambient |= self.observe({"env:PATH": None})
            # Installing a program changes a folder of PATH.
            for folder in () if path else filter(os.path.isabs, os.get_exec_path()):
                self._found_stamps.setdefault(folder, settled_stamp(Path(folder)))
        if plan.job.options["check"].get("accuracy_drop") is not None:
            facts |= self._option_facts({"labels": plan.job.spec.labels})
        if plan.job.parent:
            # The default tolerance follows from what was done to the weights on their way here.
            format_ = self.format
            facts["other:the precision it starts from"] = digest_json(
                [format_.is_lossy(), sorted(format_.precisions())]
            )
        if self._streams_source:
            facts["other:what is dropped"] = digest_json(dropped_by(self.format, self.materials))
        return facts

    @cached_property
    def check(self) -> Facts:
        if not self._loads_source:
            return self.declared_check
        return self.declared_check | {"tensors:source": self._weights_digest(self.materials.source().weights)}

    def notes(self) -> list[str]:
        """What the user should know about this family of checkpoint."""
        # The notes warn of weights taken out of a pickled module. They don't apply if the kind writes the
        # module too.
        keeps_module = self.plan.job.spec.kind is not None and self.kind.native_needs_library
        return (
            self.materials.source().notes_for(self.plan.job)
            if self._streams_source and not keeps_module
            else []
        )

    def observe(self, found: Facts) -> Facts:
        """The present state of things that an earlier run was found to use."""
        return {key: self._observe(key) for key in found}

    def as_seen_here(self, found: Facts) -> Facts:
        """A worker's facts, with those that only this process can tell.

        A worker has a search path of its own, but it is ours that later builds will ask about modules.
        """
        keys = [key for key in found if key.startswith(("module:", "env:"))]
        for key, value in found.items():
            if value == CHANGED_PERHAPS_BY_JOB and (name := path_name(key)) in self.self_updating:
                keys += [key, f"updates:{name}"]
        if self.plan.uses_source_file:
            checkpoint = Path(os.path.abspath(self.source().main))
            data = (key for key in found if kind_of(key).is_path and kind_of(key).listed_as != "code")
            paths = (self._observer.path(name_of(key)) for key in data)
            beside = [path.name for path in paths if path.is_relative_to(checkpoint.parent)]
            stem = checkpoint.name.partition(".")[0]
            keys += ["checkpoint:folder"] if beside else []
            keys += ["checkpoint:name"] if any(name.startswith(f"{stem}.") for name in beside) else []
        return found | self.observe(dict.fromkeys(keys))

    def adopt(self, found: Facts) -> list[str]:
        """Watch what a result was found to use. Gives the names of the things that are no longer so."""
        changed = []
        for key, value in found.items():
            name = name_of(key)
            if key.startswith("script:"):
                self.unseen += [] if self.trusts_scripts else [key]
                continue
            if not kind_of(key).is_path:
                # The plan's own digest covers the checkpoint's path.
                self.ambient |= {key: value} if kind_of(key).observe else {}
            elif is_utf8(name):
                path = self._observer.path(name)
                # An installer changes the folder of packages, and perhaps not the package's own.
                path = path.parent if key.startswith("package:") else path
                place = path.as_posix() if os.path.isabs(name) else portable_path(path, self._root)
                self._found_stamps.setdefault(place, settled_stamp(path))
                if anchor := anchor_of(name):
                    self.ambient |= self.observe({f"anchor:{anchor}": None})
            else:
                self.is_stamped = False
            if self._observe(key) != value:
                changed.append(path_name(key))
        return changed

    def paths_in(self, found: Iterable[str]) -> list[str]:
        """The files and folders behind these facts, relative to the project if they are in it."""
        names = (name_of(key) for key in found if kind_of(key).is_path)
        return [portable_path(self._observer.path(name), self._root) for name in names if is_utf8(name)]

    def ask_servers(self) -> None:
        """Download again what has changed on its server."""
        self.source()
        if self.plan.job.spec.kind and (self.plan.uses_kind or self.plan.compares):
            self._find_kind_files()

    @property
    def is_remote(self) -> bool:
        """Whether one of its inputs could change on a server."""
        downloads = [*self.opened.locations.values(), *self.kind_files.values()] if self.opened else []
        return any(map(self._sources.downloads.may_change, downloads))

    @property
    def all_stamps(self) -> dict[str, Stamp]:
        return self._found_stamps | self.stamps

    def watch(self, path: Path) -> None:
        self.stamps[portable_path(path, self._root)] = stamp(path)

    def changed(self) -> list[str]:
        """The files that have changed since they were read."""
        paths = [path for path, was in self.stamps.items() if stamp(self._root / path) != was]
        return paths + [
            pattern
            for pattern, was in self.globs.items()
            if expand(pattern, self._root, self._outputs) != was
        ]

    def follow_reading(self, stage: str) -> None:
        if self._streams_source:
            source = self.source()
            self._activity.follow(stage, lambda: source.bytes_read, self.materials.selected().nbytes)
        else:
            self._activity.set(stage)

    def _find_kind_files(self) -> None:
        spec = self.plan.job.spec
        found = find_kind_files(spec, self.source(), self._root, self._sources.downloads, self._activity)
        self.globs |= found.globs
        self.kind_files = found.files

    def _observe(self, key: str) -> str | None:
        if key.startswith("script:") and not self.trusts_scripts:
            return "unseen"
        if not key.startswith("checkpoint:"):
            return self._observer.observe(key)
        if not self.plan.uses_source_file:
            return None
        checkpoint = self.source().main
        return checkpoint.name if name_of(key) == "name" else portable_path(checkpoint.parent, self._root)

    def _weights_digest(self, weights: Weights) -> str:
        self.follow_reading("hashing")
        digests = tensor_digests(weights, self.materials.threads)
        self.tensor_digests |= {name: digest[:12] for name, digest in digests.items()}
        return weights_digest(weights, digests)

    def _recipe_facts(self, model: bool, inputs: bool) -> Facts:
        spec = msgspec.to_builtins(self.plan.job.spec)
        values = {key: spec[key] for key in (*(MODEL_KEYS if model else ()), *(RUN_KEYS if inputs else ()))}
        if model:
            saved = with_saved_arguments(spec["model"], lambda: self.materials.source().checkpoint)
            values["model"] = as_json(saved)
        if model or inputs:
            values["project.code"] = self._import_roots
        if model and spec["source"] == "model":
            values["source"] = "model"
        return self._option_facts(values)

    def _kind_facts(self, inputs: bool) -> Facts:
        """Its files count by their content, wherever they come from."""
        job, options = self.plan.job, msgspec.to_builtins(self.kind.options)
        values = {"kind": {key: value for key, value in options.items() if key != "files"}}
        if inputs:
            values["samples"] = msgspec.to_builtins(job.spec.samples)
            # The artifact's own are merged in only once the model is loaded.
            values["artifact"] = {key: job.options[key] for key in SIGNATURE_KEYS}
        facts: Facts = {f"other:{name}": digest_json(value) for name, value in self.kind.facts().items()}
        facts |= {f"other:{name}": self._digest(str(file)) for name, file in self.kind_files.items()}
        return self._option_facts(values) | facts

    def _option_facts(self, options: dict[str, Any]) -> Facts:
        """Facts reach the shared cache and the reasons, so a secret counts only by a digest."""
        facts: Facts = {}
        for key, value in self._secrets.with_placeholders(options).items():
            facts[f"option:{key}"] = shown = json.dumps(self._secrets.hide_in(value))
            if shown != json.dumps(value):
                facts[f"other:a URL in {key}"] = digest_json(value)
        return facts

    def _file_facts(self, patterns: list[str]) -> Facts:
        facts: Facts = {}
        for pattern in patterns:
            files = expand(pattern, self._root, self._outputs)
            if not files and any(character in pattern for character in "*?["):
                raise WeightsmithError(
                    f"'{pattern}' matches no file. Paths are relative to the folder of dodo.py."
                )
            if not files and not (self._root / pattern).is_dir():
                raise missing_file("", pattern, self._root)
            if odd := [file for file in files if file != file.encode(errors="replace").decode()]:
                raise WeightsmithError(f"'{pattern}' matches {odd[0]!a}, whose name is not UTF-8. Rename it.")
            if files != [pattern]:
                self.globs[pattern] = files
            facts |= {f"file:{file}": self._digest(file) for file in files}
            for log in filter(None, (log_of(str(self._root / file)) for file in files)):
                name = portable_path(Path(log), self._root)
                self._found_stamps.setdefault(name, settled_stamp(log))
                facts |= self.observe({f"log:{name}": None})
        return facts

    def _digest(self, path: str) -> str | None:
        full = self._root / path
        name = portable_path(full, self._root)
        if name not in self.stamps:
            self.stamps[name] = settled_stamp(full)
        return digest_at(full, self.stamps[name]) if self.stamps[name] and full.is_file() else None


def _no_model() -> Any:
    raise WeightsmithError("this format asked for the model without declaring so in `uses`")
