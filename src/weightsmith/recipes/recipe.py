"""From one composed recipe to its jobs. Everything that can be refused before any work is refused here."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from weightsmith.errors import WeightsmithError, nearest, suggestion
from weightsmith.formats.base import Format
from weightsmith.formats.graphs import graph_formats, is_folder
from weightsmith.formats.registry import format_class, format_of
from weightsmith.recipes.env_texts import only_free
from weightsmith.recipes.kind_keys import with_kind_options
from weightsmith.recipes.names import check_name
from weightsmith.recipes.plain_data import merged
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.schema.conform import SchemaError, conform
from weightsmith.schema.job import MANIFEST_SUFFIX, EnvText, Job
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.scalars import as_text
from weightsmith.schema.signature import artifact_spec, check_expressions, refuse_unused_dims
from weightsmith.schema.source import Source
from weightsmith.storage.paths import stays_inside

_FORMS = ("shape", "value", "tuple", "list", "dict")
_VALUES = ("range", "data", "fill")


class RecipeKeys(ModelSpec, frozen=True):
    """The top level of a recipe file."""

    artifacts: Annotated[dict[str, Any], doc("What to build, by name.")] = {}  # noqa: RUF012
    default: Annotated[bool, doc("Whether a plain doit builds this recipe.")] = True
    foreach: Annotated[dict[str, Any], doc("Make one recipe for each combination of values.")] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Recipe:
    name: str
    default: bool
    # Parents come before the artifacts made from them.
    jobs: dict[str, Job]
    # The recipe with every default filled in. `read_recipe` makes the same jobs from it again.
    resolved: dict[str, Any]

    @property
    def env_texts(self) -> list[EnvText]:
        return [each for job in self.jobs.values() for each in job.env_texts]

    def only(self, names: Collection[str]) -> "Recipe":
        """The named artifacts, and those that they are made from."""
        if unknown := [name for name in names if name not in self.jobs]:
            raise WeightsmithError(
                f"{self.name} has no artifact '{unknown[0]}'.{suggestion(unknown[0], self.jobs)}"
            )
        wanted = set(names)
        for name, job in reversed(self.jobs.items()):
            if name in wanted:
                wanted.update(other.name for other in job.needs)
        jobs = {name: job for name, job in self.jobs.items() if name in wanted}
        artifacts = {name: job.options for name, job in jobs.items()}
        return Recipe(self.name, self.default, jobs, self.resolved | {"artifacts": artifacts})


def read_recipe(
    name: str, data: Mapping[str, Any], file: str, root: Path, env_texts: Collection[EnvText] = ()
) -> Recipe:
    """Validate composed and resolved `data`. Errors start with `file`."""
    try:
        return validate_recipe(name, data, root, env_texts=env_texts)
    except SchemaError as error:
        raise WeightsmithError(f"{file}: {error}") from None


def validate_recipe(
    name: str,
    data: Mapping[str, Any],
    root: Path,
    is_member: bool = False,
    env_texts: Collection[EnvText] = (),
) -> Recipe:
    """As `read_recipe`, for a caller that knows which file or override each key came from."""
    return _Reader(name, dict(data), root, is_member, env_texts).recipe()


class _Reader:
    def __init__(
        self, name: str, data: dict[str, Any], root: Path, is_member: bool, env_texts: Collection[EnvText]
    ) -> None:
        self._env_texts = env_texts
        self._name, self._data, self._root, self._is_member = name, data, root, is_member
        _check_source(data)
        if isinstance(data.get("artifacts"), list):
            raise SchemaError(
                "artifacts", "expected a mapping. To use presets, write `defaults: [{artifacts: [...]}]`"
            )
        self._keys = conform(data, RecipeKeys, root)
        self._spec = ModelSpec(**{field: getattr(self._keys, field) for field in ModelSpec.__struct_fields__})
        self._spec = with_kind_options(self._spec, root)
        self._declared = {as_text(str(key)): body for key, body in (data.get("artifacts") or {}).items()}
        # Setting an artifact to null takes out one that a shared default brought in.
        self._declared = {key: body for key, body in self._declared.items() if body is not None}
        self._jobs: dict[str, Job] = {}

    def recipe(self) -> Recipe:
        if not self._declared:
            raise SchemaError(
                "artifacts", "the recipe declares none. Add one, such as `half: {format: torch}`"
            )
        if self._spec.source == "model" and self._spec.model is None:
            raise SchemaError("source", "`source: model` needs the key `model`")
        for key in (
            ("inputs", "call", "outputs", "graphs", "labels", "load") if not self._spec.has_model else ()
        ):
            if getattr(self._spec, key) != getattr(ModelSpec(self._spec.source), key):
                raise SchemaError(key, "it needs the recipe to have `model: {_target_: ...}`")
        for name in self._spec.graphs:
            try:
                check_name(name, "a graph")
            except WeightsmithError as error:
                raise SchemaError(f"graphs.{name}", str(error)) from None
        _check_expressions(self._spec)
        for name in self._declared:
            self._job(name, ())
        self._check_files()
        self._check_source_is_used()
        if self._spec.kind is None:
            self._check_dims_are_used()
        resolved = msgspec.to_builtins(self._spec) | {"default": self._keys.default}
        resolved["artifacts"] = {name: job.options for name, job in self._jobs.items()}
        return Recipe(self._name, self._keys.default, self._jobs, as_lists(resolved))

    def _job(self, name: str, children: tuple[str, ...]) -> Job:
        if name in self._jobs:
            return self._jobs[name]
        key = f"artifacts.{name}"
        if name in children:
            raise SchemaError(
                f"{key}.from", f"a cycle: {' from '.join((*children[children.index(name) :], name))}"
            )
        try:
            check_name(name, "an artifact")
        except WeightsmithError as error:
            raise SchemaError(key, str(error)) from None
        options = self._options(name, key)
        parent = None
        if options.from_ is not None:
            if options.from_ not in self._declared:
                others = [other for other in self._declared if other != name]
                raise SchemaError(
                    f"{key}.from", f"no artifact '{options.from_}'.{suggestion(options.from_, others)}"
                )
            parent = self._job(options.from_, (*children, name))
        plain = as_lists(msgspec.to_builtins(options))
        job = Job(self._name, name, options.format, name, plain, self._spec, parent)
        members = (self._member(other, (*children, name)) for other in format_of(job).member_names())
        job = msgspec.structs.replace(job, members=tuple(members))
        # With a kind, the inputs are known only in the worker, so formats/settling.py does this.
        if self._spec.kind is None:
            job = msgspec.structs.replace(job, spec=self._artifact_spec(job, options, key))
        file = options.file or (name if is_folder(format_of(job)) else format_of(job).default_file())
        if not stays_inside(file) or file.startswith(".") or file.lower().endswith(MANIFEST_SUFFIX):
            raise SchemaError(
                f"{key}.file",
                f"'{file}' must be a name inside the recipe's folder, with no '..', "
                f"not starting with a dot and not ending in {MANIFEST_SUFFIX}",
            )
        job = msgspec.structs.replace(job, file=file)
        try:
            format_ = format_of(job)
            format_.validate_artifact()
            for each in graph_formats(format_).values():
                each.validate()
            _check_needs(format_)
        except WeightsmithError as error:
            raise SchemaError(key, str(error)) from None
        self._jobs[name] = msgspec.structs.replace(
            job,
            file=format_.main_file(PurePosixPath(file).as_posix()),
            env_texts=only_free(self._env_texts, job.spec, self._spec, options),
        )
        return self._jobs[name]

    def _member(self, name: str, children: tuple[str, ...]) -> Job:
        if name not in self._declared:
            hint = suggestion(name, (other for other in self._declared if other != children[-1]))
            raise SchemaError(
                f"artifacts.{children[-1]}",
                f"no artifact '{name}'.{hint} A project's file is written ./{name}",
            )
        return self._job(name, children)

    def _options(self, name: str, key: str) -> ArtifactOptions:
        body = self._declared[name]
        if not isinstance(body, dict):
            raise SchemaError(key, f"expected a mapping, such as {{format: {as_text(str(body))}}}")
        if body.get("format") is None:
            if typo := nearest("format", (str(each) for each in body if each != "format")):
                raise SchemaError(f"{key}.{typo}", "unknown key. Did you mean 'format'?")
            other = nearest(name, (other for other in self._declared if other != name))
            hint = (
                f"Did you mean the artifact '{other}'?"
                if other
                else "Add one, or list a preset under defaults."
            )
            raise SchemaError(key, f"it has no format. {hint}")
        format_name = as_text(str(body["format"]))
        try:
            options_type = format_class(format_name).options_type
        except WeightsmithError as error:
            raise SchemaError(f"{key}.format", str(error)) from None
        if isinstance(body.get("inputs"), dict):
            body = body | {"inputs": self._merged_inputs(body["inputs"], body.get("graphs"))}
        return conform(body, options_type, self._root, key)

    def _merged_inputs(self, own: dict[str, Any], graphs: Any) -> dict[str, Any]:
        """An artifact may give only the keys of an input that it changes."""
        declared = self._data.get("graphs") or {}
        chosen = [declared[n] for n in declared if graphs is None or n == graphs or n in graphs]
        places = [*chosen, self._data] if graphs else [self._data, *chosen]
        inputs: dict[str, Any] = {}
        for name, spec in own.items():
            base = dict(
                next((found for each in places if (found := (each.get("inputs") or {}).get(name))), {})
            )
            given = (
                {key for key in spec if spec[key] is not None or key == "value"}
                if isinstance(spec, dict)
                else ()
            )
            # An input has one form, and a tensor one source of values, so giving one replaces the others.
            for choices, replaced in ((_FORMS, (*_FORMS, *_VALUES, "dtype")), (_VALUES, _VALUES)):
                if any(key in given and key not in base for key in choices):
                    base = {key: value for key, value in base.items() if key not in replaced}
            inputs[name] = merged(base, spec)
        return inputs

    def _artifact_spec(self, job: Job, options: ArtifactOptions, key: str) -> ModelSpec:
        # What is made from an export takes the inputs that it was exported with.
        parent = job.parent
        base = parent.spec if parent and not format_class(parent.format).holds_weights else self._spec
        return artifact_spec(base, options, format_of(job).is_graph(), key)

    def _check_dims_are_used(self) -> None:
        used = used_dims(self._spec, self._jobs.values())
        for name, graph in self._spec.graphs.items():
            refuse_unused_dims(graph.dims, used, f"graphs.{name}.dims")
        # The members of a family share their dims, and each takes those that it needs.
        if not self._is_member:
            refuse_unused_dims(self._spec.dims, used, "dims")
        dims = {dim: size for dim, size in self._spec.dims.items() if dim in used}
        self._spec = msgspec.structs.replace(self._spec, dims=dims)

    def _check_source_is_used(self) -> None:
        source, uses = self._spec.source, [format_of(job).uses() for job in self._jobs.values()]
        reads_weights = any(each.weights or each.model for each in uses)
        if isinstance(source, Source) and not reads_weights and source != source.bare():
            raise SchemaError(
                "source", "only path and sha256 apply: every artifact takes the checkpoint as a file"
            )

    def _check_files(self) -> None:
        # Letter case is ignored, as some file systems ignore it.
        owners: dict[str, str] = {}
        for name, job in self._jobs.items():
            for file in (job.file, name + MANIFEST_SUFFIX):
                path = f"{PurePosixPath(file.casefold())}/"
                for other, owner in owners.items():
                    if path.startswith(other) or other.startswith(path):
                        raise SchemaError(
                            f"artifacts.{name}",
                            f"it and '{owner}' would both write '{file}'. Give one another file.",
                        )
                owners[path] = name


def used_dims(spec: ModelSpec, jobs: Iterable[Job]) -> set[str]:
    graphs = [msgspec.structs.replace(each, dims=spec.dims | each.dims) for each in spec.by_graph().values()]
    graphs += [graph for job in jobs for graph in job.spec.by_graph().values()]
    return {dim for graph in graphs for dim in graph.named_dims}


def as_lists(data: Any) -> Any:
    """Plain data as JSON and YAML would give it back: without tuples."""
    if isinstance(data, dict):
        return {key: as_lists(value) for key, value in data.items()}
    return [as_lists(item) for item in data] if isinstance(data, list | tuple) else data


def _check_source(data: Mapping[str, Any]) -> None:
    source = data.get("source")
    if source is None and not nearest("source", map(str, data.keys() - RecipeKeys.__struct_fields__)):
        raise SchemaError(
            "source",
            "the recipe has none. Add `source: {path: CHECKPOINT}`, "
            "or `source: model` for the weights that the model's constructor gives.",
        )
    if isinstance(source, str) and source != "model":
        raise SchemaError("source", f"to name a checkpoint, write `source: {{path: {as_text(source)}}}`")


def _check_expressions(spec: ModelSpec) -> None:
    check_expressions(spec.dims, "dims")
    for name, graph in spec.graphs.items():
        check_expressions(graph.dims, f"graphs.{name}.dims")


def _check_needs(format_: Format[Any]) -> None:
    job, uses = format_.job, format_.uses()
    if uses.model and not job.spec.has_model:
        raise WeightsmithError("it needs the recipe to have `model: {_target_: ...}`")
    if uses.inputs and not (job.spec.inputs or job.spec.graphs or job.spec.kind):
        raise WeightsmithError(
            "it needs the recipe to have `inputs`, such as {image: {shape: [1, 3, 224, 224]}}"
        )
    if uses.source_file and job.spec.source == "model":
        raise WeightsmithError("it needs a checkpoint or `from`, and the recipe has `source: model`")
    if uses.source_file and isinstance(job.spec.source, Source) and job.spec.source.average:
        raise WeightsmithError("it takes a file, and an average is none. Make it `from` another artifact.")
    if uses.weights and format_.parent and not format_.parent.holds_weights:
        raise WeightsmithError(
            f"format {job.format} needs weights, and '{format_.parent.job.name}' "
            f"(format {format_.parent.job.format}) can't give them back"
        )
    if is_folder(format_) and format_.parent and format_.parent.is_graph() != is_folder(format_.parent):
        raise WeightsmithError(f"'{format_.parent.job.name}' has no graphs to start from")
    if format_.options.check.accuracy_drop is not None and job.spec.labels is None:
        raise WeightsmithError(
            "check.accuracy_drop needs the recipe to have `labels`: a .npy file, `folders` or a column"
        )
    if format_.options.check.bounds_outputs:
        if not format_.can_run():
            raise WeightsmithError(f"format {job.format} can't be run, so check takes only max_size")
        if not (job.spec.runnable or job.spec.kind):
            raise WeightsmithError(
                "check compares outputs, which needs the recipe to have `model` and `inputs`"
            )
