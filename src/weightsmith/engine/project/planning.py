"""From a validated recipe to its plans, by asking each artifact's format."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

import weightsmith
from weightsmith.engine.project.own_code import digest_own_code
from weightsmith.engine.project.plan import MODEL_LIBRARIES, Plan, RecipePlan
from weightsmith.formats.base import Format
from weightsmith.formats.registry import BUILT_IN, format_of, installed_formats, runs_other_code
from weightsmith.models.kinds import registry as kinds
from weightsmith.recipes.recipe import Recipe
from weightsmith.schema.job import Job, OtherPython
from weightsmith.schema.source import Source
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.libraries import canonical, library_version
from weightsmith.tracking.facts import Facts

# Cached for each process. project.py discards its plans when our source files change.
_own_code_digest = cache(digest_own_code)


def plan_recipe(recipe: Recipe, stem: str, toolchains: Mapping[str, OtherPython]) -> RecipePlan:
    """Plan each of a recipe's artifacts. `stem` is its file's name, and `toolchains` are by format."""
    plans = {name: plan_job(job, toolchains.get(job.format)) for name, job in recipe.jobs.items()}
    return RecipePlan(recipe.name, stem, recipe.default, plans)


def plan_job(job: Job, toolchain: OtherPython | None = None) -> Plan:
    """Plan one artifact. `toolchain` is the Python that its format's tools run in, if that is not ours."""
    if toolchain:
        job = _with_toolchain(job, toolchain)
    format_ = format_of(job)
    spec = job.spec
    uses = format_.uses()
    uses_model = uses.model or (uses.weights and job.parent is None and spec.source == "model")
    uses_kind = bool(spec.kind) and (uses.kind or uses_model or uses.inputs)
    compares = format_.is_held_to_model()

    build_files = _build_files(format_, uses_model, compares)
    check_files = []
    check_tools: Facts = {}
    if compares:
        check_files = [file for file in _check_files(format_) if file not in build_files]
        check_tools = _model_versions(job) | _kind_plugin_facts(job) | _versions(format_.check_libraries())
        if isinstance(spec.source, Source) and spec.source.lora:
            check_tools |= _versions(["peft", "diffusers"])

    runs_model = uses_model or uses.inputs or compares
    runs_plugin_kind = uses_kind and spec.kind_name not in kinds.BUILT_IN
    runs_other_format = any(runs_other_code(used.format) for used in (job, job.parent) if used)
    plan = Plan(
        job=job,
        # A placeholder, which puts the version into the digest that replaces it below.
        digest=weightsmith.__version__,
        uses_weights=uses.weights,
        uses_model=uses_model,
        uses_inputs=uses.inputs,
        uses_source_file=uses.source_file,
        compares=compares,
        needs_worker=runs_model or runs_plugin_kind or runs_other_format,
        build_files=build_files,
        check_files=check_files,
        build_tools=_build_tools(format_, uses_model, uses_kind),
        check_tools=check_tools,
        uses_kind=uses_kind,
        traces_model=(uses.model and not uses.only_structure) or uses.inputs or format_.layout().is_graph,
    )
    return replace(plan, digest=digest_bytes(msgspec.msgpack.encode(plan)))


def plugin_files(recipe: Recipe) -> list[str]:
    """The files of the modules that define this recipe's formats and kind, if those are plugins."""
    jobs = recipe.jobs.values()
    classes: list[type] = [type(format_of(job)) for job in jobs if job.format not in BUILT_IN]
    plugin_kinds = {job.spec.kind_name for job in jobs} - {"", *kinds.BUILT_IN}
    classes += map(kinds.kind_class, plugin_kinds)
    return [file for plugin in classes for file in _class_files(plugin)]


def _with_toolchain(job: Job, toolchain: OtherPython) -> Job:
    """The job with its toolchain, of which only the versions that its format uses are kept."""
    names = ("python", *format_of(job).libraries())
    versions = {name: toolchain.versions.get(canonical(name)) for name in names}
    return replace(job, toolchain=OtherPython(toolchain.path, versions))


def _build_files(format_: Format[Any], uses_model: bool, compares: bool) -> list[str]:
    """The paths and globs that writing reads, besides the source."""
    spec = format_.job.spec
    files = list(format_.input_files())
    # `deps` are inputs of the build, unless only the checks run the user's code.
    if uses_model or format_.runs_a_program or not compares:
        files += spec.deps or ()
    if format_.uses().inputs:
        files += spec.data_files
    return list(dict.fromkeys(files))


def _check_files(format_: Format[Any]) -> list[str]:
    """The paths and globs that a comparison with the source model reads."""
    spec = format_.job.spec
    files = [*(spec.deps or ()), *spec.data_files]
    if format_.options.check.accuracy_drop is not None:
        files += spec.label_files
    return list(dict.fromkeys(files))


def _build_tools(format_: Format[Any], uses_model: bool, uses_kind: bool) -> Facts:
    """The facts of the libraries and code that decide the artifact's bytes."""
    facts = _format_versions(format_)
    if uses_model:
        facts |= _model_versions(format_.job)
    facts["weightsmith:code"] = _own_code_digest()
    facts |= _format_plugin_facts(format_)
    if format_.parent and format_.uses().weights:
        # The parent's format reads the weights out of its file.
        facts |= _format_plugin_facts(format_.parent)
    if uses_kind:
        facts |= _kind_plugin_facts(format_.job)
    return facts


def _versions(libraries: Iterable[str]) -> Facts:
    return {f"library:{name}": library_version(name) for name in sorted(set(libraries))}


def _model_versions(job: Job) -> Facts:
    """The versions of the libraries that load and run the job's model."""
    libraries = list(MODEL_LIBRARIES)
    if job.spec.kind:
        libraries += kinds.kind_class(job.spec.kind_name).libraries
    return _versions(libraries)


def _format_versions(format_: Format[Any]) -> Facts:
    """The versions of the format's libraries, in its toolchain if it has one.

    A toolchain's torch or NumPy gets a fact of its own if it differs from ours, since both then count.
    """
    toolchain = format_.job.toolchain
    if toolchain is None:
        return _versions(format_.libraries())
    facts = {}
    for name, version in toolchain.versions.items():
        if name in MODEL_LIBRARIES and version != library_version(name):
            facts[f"library:{name} ({format_.job.format} toolchain)"] = version
        elif name != "python":
            facts[f"library:{name}"] = version
    return facts


def _format_plugin_facts(format_: Format[Any]) -> Facts:
    """The version and code of a plugin's format. A built-in one is covered by our own digest."""
    name = format_.job.format
    if name in BUILT_IN:
        return {}
    _, distribution = installed_formats()[name]
    return {f"other:the code of format {name}": _plugin_digest(type(format_), distribution)}


def _kind_plugin_facts(job: Job) -> Facts:
    """The version and code of a plugin's kind. A built-in one is covered by our own digest."""
    name = job.spec.kind_name
    if not name or name in kinds.BUILT_IN:
        return {}
    _, distribution = kinds.installed_kinds()[name]
    return {f"other:the code of kind {name}": _plugin_digest(kinds.kind_class(name), distribution)}


def _plugin_digest(plugin: type, distribution: str) -> str:
    files = [digest_file(Path(file)) for file in _class_files(plugin)]
    return digest_json([library_version(distribution), files])


def _class_files(plugin: type) -> list[str]:
    """The files that define a class and its bases, other than ours and the standard library's."""
    files = []
    for base in plugin.__mro__:
        module = base.__module__
        if module.startswith("weightsmith.") or module in sys.stdlib_module_names:
            continue
        file = getattr(sys.modules[module], "__file__", None)
        if file and file not in files:
            files.append(file)
    return files
