"""From one composed recipe to its jobs. Everything that can be refused before any work is refused here."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from weightsmith.errors import NeedsModelError, WeightsmithError, listing, nearest, suggestion
from weightsmith.formats.base import Format
from weightsmith.formats.precision import format_advice, is_precision, precision_advice
from weightsmith.formats.registry import BUILT_IN, format_class, format_names, format_of
from weightsmith.models.kinds.registry import kind_class, kind_names, kind_of
from weightsmith.pipeline.artifact import is_folder
from weightsmith.pipeline.resolve import validate
from weightsmith.recipes.catalog import check_name
from weightsmith.recipes.env_texts import only_free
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

# The keys of an input that give its form, and those that give a tensor's values. It has one of each at most.
_FORM_KEYS = ("shape", "value", "tuple", "list", "dict")
_VALUE_KEYS = ("range", "data", "fill")
_KEYS_THAT_NEED_A_MODEL = ("inputs", "call", "outputs", "graphs", "labels", "load", "prepare")


class RecipeKeys(ModelSpec, frozen=True):
    """The top level of a recipe file."""

    artifacts: Annotated[dict[str, Any], doc("What to build, by name.")] = {}  # noqa: RUF012
    default: Annotated[bool, doc("Whether a plain doit builds this recipe.")] = True
    foreach: Annotated[dict[str, Any], doc("Make one recipe for each combination of values.")] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Recipe:
    """A validated recipe, with a job for each of its artifacts."""

    name: str
    # Whether a plain `doit` builds it.
    default: bool
    # Parents come before the artifacts made from them.
    jobs: dict[str, Job]
    # The recipe with every default filled in. `read_recipe` makes the same jobs from it again.
    resolved: dict[str, Any]

    @property
    def env_texts(self) -> list[EnvText]:
        """The texts from environment variables in all its jobs."""
        return [text for job in self.jobs.values() for text in job.env_texts]

    def only(self, names: Collection[str]) -> "Recipe":
        """This recipe with only the named artifacts, and those that they are made from."""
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
    """As `read_recipe`, but raises SchemaError, for a caller that knows where each key came from.

    `is_member` is set for a member of a family.
    """
    return _RecipeValidator(name, dict(data), root, is_member, env_texts).recipe()


def used_dims(spec: ModelSpec, jobs: Iterable[Job]) -> set[str]:
    """The dimensions that any input uses, in the recipe's own graphs or in those of its jobs."""
    graphs = [replace(graph, dims=spec.dims | graph.dims) for graph in spec.by_graph().values()]
    graphs += [graph for job in jobs for graph in job.spec.by_graph().values()]
    return {dim for graph in graphs for dim in graph.named_dims}


def as_lists(data: Any) -> Any:
    """Plain data as JSON and YAML would give it back: without tuples."""
    if isinstance(data, dict):
        return {key: as_lists(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [as_lists(item) for item in data]
    return data


class _RecipeValidator:
    """Validates one recipe's data, and makes its jobs."""

    def __init__(
        self, name: str, data: dict[str, Any], root: Path, is_member: bool, env_texts: Collection[EnvText]
    ) -> None:
        self._name = name
        self._data = data
        self._root = root
        self._is_member = is_member
        self._env_texts = env_texts
        _check_source(data)
        _check_for_artifact_keys(data)
        if isinstance(data.get("artifacts"), list):
            raise SchemaError(
                "artifacts", "expected a mapping. To use presets, write `defaults: [{artifacts: [...]}]`"
            )
        keys = conform(data, RecipeKeys, root)
        self._default = keys.default
        spec = ModelSpec(**{field: getattr(keys, field) for field in ModelSpec.__struct_fields__})
        self._spec = _with_kind_options(spec, root)
        artifacts = {as_text(str(key)): body for key, body in (data.get("artifacts") or {}).items()}
        # Setting an artifact to null takes out one that a shared default brought in.
        self._declared = {key: body for key, body in artifacts.items() if body is not None}
        self._jobs: dict[str, Job] = {}

    def recipe(self) -> Recipe:
        if not self._declared:
            raise SchemaError(
                "artifacts", "the recipe declares none. Add one, such as `half: {format: torch}`"
            )
        _check_spec(self._spec)
        for name in self._declared:
            self._job(name, ())
        self._check_files_differ()
        self._check_source_is_used()
        spec = self._spec
        if spec.kind is None:
            spec = self._without_unused_dims()
        resolved = msgspec.to_builtins(spec) | {"default": self._default}
        resolved["artifacts"] = {name: job.options for name, job in self._jobs.items()}
        return Recipe(self._name, self._default, self._jobs, as_lists(resolved))

    def _job(self, name: str, dependents: tuple[str, ...]) -> Job:
        """The artifact's job, made after those that it needs. `dependents` are the ones waiting for it."""
        if name in self._jobs:
            return self._jobs[name]
        key = f"artifacts.{name}"
        if name in dependents:
            cycle = (*dependents[dependents.index(name) :], name)
            raise SchemaError(f"{key}.from", f"a cycle: {' from '.join(cycle)}")
        with _errors_at(key):
            check_name(name, "an artifact")
        options = self._options(name, key)
        parent = self._parent(options, (*dependents, name))

        # The format is asked about the job as far as it is known, so the job is filled in step by step.
        plain_options = as_lists(msgspec.to_builtins(options))
        job = Job(self._name, name, options.format, name, plain_options, self._spec, parent)
        members = [self._member(member, (*dependents, name)) for member in format_of(job).layout().members]
        job = replace(job, members=tuple(members))
        # With a kind, the inputs are known only in the worker, so pipeline/resolve.py does this.
        if self._spec.kind is None:
            job = replace(job, spec=self._artifact_spec(job, options, key))
        job = replace(job, file=_file_name(job, options, key))
        with _errors_at(key):
            format_ = format_of(job)
            validate(format_)
            _check_needs(format_)
        env_texts = only_free(self._env_texts, job.spec, self._spec, options)
        self._jobs[name] = replace(job, file=format_.layout().main_file, env_texts=env_texts)
        return self._jobs[name]

    def _parent(self, options: ArtifactOptions, dependents: tuple[str, ...]) -> Job | None:
        """The job that `from` names in the options of the last of `dependents`."""
        if options.from_ is None:
            return None
        if options.from_ not in self._declared:
            hint = suggestion(options.from_, self._names_except(dependents[-1]))
            raise SchemaError(f"artifacts.{dependents[-1]}.from", f"no artifact '{options.from_}'.{hint}")
        return self._job(options.from_, dependents)

    def _member(self, name: str, dependents: tuple[str, ...]) -> Job:
        """The job of an artifact whose files the last of `dependents` includes."""
        if name not in self._declared:
            hint = suggestion(name, self._names_except(dependents[-1]))
            raise SchemaError(
                f"artifacts.{dependents[-1]}",
                f"no artifact '{name}'.{hint} A project's file is written ./{name}",
            )
        return self._job(name, dependents)

    def _names_except(self, name: str) -> list[str]:
        return [other for other in self._declared if other != name]

    def _options(self, name: str, key: str) -> ArtifactOptions:
        """The artifact's keys as the options of its format."""
        body = self._declared[name]
        if not isinstance(body, dict):
            raise SchemaError(key, f"expected a mapping, such as {{format: {as_text(str(body))}}}")
        if body.get("format") is None:
            if typo := nearest("format", (str(written) for written in body if written != "format")):
                raise SchemaError(f"{key}.{typo}", "unknown key. Did you mean 'format'?")
            hint = "Add one, or list a preset under defaults."
            if other := nearest(name, self._names_except(name)):
                hint = f"Did you mean the artifact '{other}'?"
            raise SchemaError(key, f"it has no format. {hint}")
        format_name = as_text(str(body["format"]))
        if format_name not in BUILT_IN and format_name not in format_names():
            raise SchemaError(f"{key}.format", _unknown_format(format_name))
        with _errors_at(f"{key}.format"):
            options_type = format_class(format_name).options_type
        if isinstance(body.get("inputs"), dict):
            inputs = {}
            for input_name, changes in body["inputs"].items():
                inputs[input_name] = _merged_input(
                    self._declared_input(input_name, body.get("graphs")), changes
                )
            body = body | {"inputs": inputs}
        try:
            return conform(body, options_type, self._root, key)
        except SchemaError as error:
            refused = error.key.removeprefix(f"{key}.")
            raise SchemaError(error.key, _key_advice(format_name, refused, body) or error.problem) from None

    def _declared_input(self, name: str, selected: Any) -> dict[str, Any]:
        """The recipe's keys for an input. `selected` is the artifact's `graphs`, which are searched first."""
        declared = self._data.get("graphs") or {}
        if isinstance(selected, str):
            selected = [selected]
        graphs = [declared[graph] for graph in declared if selected is None or graph in selected]
        scopes = [*graphs, self._data] if selected else [self._data, *graphs]
        for scope in scopes:
            if keys := (scope.get("inputs") or {}).get(name):
                return dict(keys)
        return {}

    def _artifact_spec(self, job: Job, options: ArtifactOptions, key: str) -> ModelSpec:
        is_graph = format_of(job).layout().is_graph
        if job.parent and not format_class(job.parent.format).holds_weights:
            # What is made from an export takes the inputs that it was exported with.
            return artifact_spec(job.parent.spec, options, is_graph, key, is_base_exported=True)
        return artifact_spec(self._spec, options, is_graph, key)

    def _without_unused_dims(self) -> ModelSpec:
        """The spec with only the dims that inputs use. Any other is an error, except in a family."""
        used = used_dims(self._spec, self._jobs.values())
        for name, graph in self._spec.graphs.items():
            refuse_unused_dims(graph.dims, used, f"graphs.{name}.dims")
        # The members of a family share their dims, and each takes those that it needs.
        if not self._is_member:
            refuse_unused_dims(self._spec.dims, used, "dims")
        return replace(self._spec, dims={dim: size for dim, size in self._spec.dims.items() if dim in used})

    def _check_source_is_used(self) -> None:
        """Refuse keys of `source` that change the weights, if no artifact reads the weights."""
        source = self._spec.source
        all_uses = [format_of(job).uses() for job in self._jobs.values()]
        reads_weights = any(uses.weights or uses.model for uses in all_uses)
        if isinstance(source, Source) and not reads_weights and source != source.bare():
            raise SchemaError(
                "source", "only path and sha256 apply: every artifact takes the checkpoint as a file"
            )

    def _check_files_differ(self) -> None:
        """Refuse two artifacts that write the same path, or one inside the other's folder."""
        owners: dict[str, str] = {}
        for name, job in self._jobs.items():
            for file in (job.file, name + MANIFEST_SUFFIX):
                # Letter case is ignored, as some file systems ignore it.
                path = f"{PurePosixPath(file.casefold())}/"
                for other, owner in owners.items():
                    if path.startswith(other) or other.startswith(path):
                        raise SchemaError(
                            f"artifacts.{name}",
                            f"it and '{owner}' would both write '{file}'. Give one another file.",
                        )
                owners[path] = name


@contextmanager
def _errors_at(key: str) -> Iterator[None]:
    """Report any WeightsmithError as a mistake in `key`."""
    try:
        yield
    except WeightsmithError as error:
        raise SchemaError(key, error) from None


def _unknown_format(name: str) -> str:
    """The message for a format that is misspelt, named by its files' suffix, a precision, or not ours."""
    if is_precision(name):
        return format_advice(name)
    suffix = f".{name.lower().lstrip('.')}"
    classes = {other: format_class(other) for other in BUILT_IN}
    by_suffix = (other for other, each in classes.items() if suffix in (each.suffix, *each.other_suffixes))
    if meant := next(by_suffix, None) or nearest(name, format_names(), cutoff=0.7):
        return f"unknown format '{name}'. Did you mean '{meant}'?"
    return (
        f"unknown format '{name}'. Choose from: {', '.join(format_names())}. "
        "`format: command` runs any other converter."
    )


def _key_advice(format_name: str, key: str, body: Mapping[str, Any]) -> str | None:
    """For an artifact's key that was refused: another key for its precision, or the formats that have it."""
    if key not in body:
        return None
    value = as_text(str(body[key]))
    if key in ("dtype", "quantize") and (advice := precision_advice(format_name, key, value)):
        return advice
    owners = [name for name in BUILT_IN if key in format_class(name).options_type.__struct_encode_fields__]
    if owners and key not in format_class(format_name).options_type.__struct_encode_fields__:
        return f"unknown key for format {format_name}. It is a key of {listing(owners, 9)}."
    return None


def _check_for_artifact_keys(data: Mapping[str, Any]) -> None:
    """Explain an artifact's key at the top of a recipe, where `conform` would only list the others."""
    for key in data:
        if key in ArtifactOptions.__struct_encode_fields__ and key not in RecipeKeys.__struct_fields__:
            raise SchemaError(key, f"unknown key. It belongs to an artifact: artifacts.NAME.{key}")


def _with_kind_options(spec: ModelSpec, root: Path) -> ModelSpec:
    """The spec with its kind validated, as a mapping in which every option has its value."""
    if spec.kind is None:
        if spec.samples is not None:
            raise SchemaError(
                "samples", "they need a `kind` to prepare them. Without one, write `inputs.NAME.data`."
            )
        return spec
    given = spec.kind if isinstance(spec.kind, dict) else {"name": spec.kind}
    if not isinstance(given.get("name"), str):
        raise SchemaError("kind.name", f"this key is required. Choose from: {', '.join(kind_names())}.")
    with _errors_at("kind"):
        kind = kind_class(given["name"])
    options = conform(given, kind.options_type, root, "kind")
    spec = replace(spec, kind=msgspec.json.decode(msgspec.json.encode(options)))
    if spec.source == "model":
        raise SchemaError("kind", "it needs a checkpoint, and the recipe has `source: model`")
    if kind.needs_model and spec.model is None:
        raise SchemaError("kind", f"{options.name} needs the recipe to have `model: {{_target_: ...}}`")
    if spec.labels and spec.samples and spec.samples.text and not (spec.samples.column or spec.label_files):
        raise SchemaError("labels", "a column needs samples.text to be a table, with samples.column")
    with _errors_at("kind"):
        kind_of(spec).validate()
    return spec


def _merged_input(declared: dict[str, Any], changes: Any) -> Any:
    """One input of an artifact, which may give only the keys that it changes.

    An input has one form, and a tensor one source of values, so giving another replaces the declared one.
    """
    if not isinstance(changes, dict):
        return changes
    # For `value`, null is a constant like any other.
    new_keys = {key for key in changes if changes[key] is not None or key == "value"} - declared.keys()
    replaced: tuple[str, ...] = ()
    if new_keys.intersection(_FORM_KEYS):
        replaced = (*_FORM_KEYS, *_VALUE_KEYS, "dtype")
    elif new_keys.intersection(_VALUE_KEYS):
        replaced = _VALUE_KEYS
    return merged({key: value for key, value in declared.items() if key not in replaced}, changes)


def _file_name(job: Job, options: ArtifactOptions, key: str) -> str:
    """The artifact's file or folder, relative to the recipe's folder."""
    if options.file:
        file = options.file
    elif is_folder(format_of(job)):
        file = job.name
    else:
        file = format_of(job).layout().default_file
    if not stays_inside(file) or file.startswith(".") or file.lower().endswith(MANIFEST_SUFFIX):
        raise SchemaError(
            f"{key}.file",
            f"'{file}' must be a name inside the recipe's folder, with no '..', "
            f"not starting with a dot and not ending in {MANIFEST_SUFFIX}",
        )
    return PurePosixPath(file).as_posix()


def _check_source(data: Mapping[str, Any]) -> None:
    """Explain a missing `source`, or a bare path, better than `conform`, which gets the typos."""
    source = data.get("source")
    if source is None and not nearest("source", map(str, data.keys() - RecipeKeys.__struct_fields__)):
        raise SchemaError(
            "source",
            "the recipe has none. Add `source: {path: CHECKPOINT}`, "
            "or `source: model` for the weights that the model's constructor gives.",
        )
    if isinstance(source, str) and source != "model":
        raise SchemaError("source", f"to name a checkpoint, write `source: {{path: {as_text(source)}}}`")


def _check_spec(spec: ModelSpec) -> None:
    """Check the keys that all artifacts share."""
    if spec.source == "model" and spec.model is None:
        raise SchemaError("source", "`source: model` needs the key `model`")
    if not spec.has_model:
        defaults = ModelSpec(spec.source)
        for key in _KEYS_THAT_NEED_A_MODEL:
            if getattr(spec, key) != getattr(defaults, key):
                raise SchemaError(key, "it needs the recipe to have `model: {_target_: ...}`")
    for name in spec.graphs:
        with _errors_at(f"graphs.{name}"):
            check_name(name, "a graph")
    check_expressions(spec.dims, "dims")
    for name, graph in spec.graphs.items():
        check_expressions(graph.dims, f"graphs.{name}.dims")


def _check_needs(format_: Format[Any]) -> None:
    """Check that the recipe has all that the artifact's format and its `check` need."""
    job = format_.job
    uses = format_.uses()
    parent = format_.parent
    if uses.model and not job.spec.has_model:
        raise NeedsModelError("it needs the recipe to have `model: {_target_: ...}`")
    if uses.inputs and not (job.spec.inputs or job.spec.graphs or job.spec.kind):
        raise NeedsModelError(
            "it needs the recipe to have `inputs`, such as {image: {shape: [1, 3, 224, 224]}}"
        )
    if uses.source_file and job.spec.source == "model":
        raise WeightsmithError("it needs a checkpoint or `from`, and the recipe has `source: model`")
    if uses.source_file and isinstance(job.spec.source, Source) and job.spec.source.average:
        raise WeightsmithError("it takes a file, and an average is none. Make it `from` another artifact.")
    if uses.weights and parent and not parent.holds_weights:
        raise WeightsmithError(
            f"format {job.format} needs weights, and '{parent.job.name}' "
            f"(format {parent.job.format}) can't give them back"
        )
    if is_folder(format_) and parent and parent.layout().is_graph != is_folder(parent):
        raise WeightsmithError(f"'{parent.job.name}' has no graphs to start from")
    if format_.options.check.accuracy_drop is not None and job.spec.labels is None:
        raise NeedsModelError(
            "check.accuracy_drop needs the recipe to have `labels`: a .npy file, `folders` or a column"
        )
    if format_.options.check.bounds_outputs:
        if not format_.can_run():
            raise WeightsmithError(f"format {job.format} can't be run, so check takes only max_size")
        if not (job.spec.runnable or job.spec.kind):
            raise NeedsModelError(
                "check compares outputs, which needs the recipe to have `model` and `inputs`"
            )
