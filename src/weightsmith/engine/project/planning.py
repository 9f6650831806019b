"""From a validated recipe to its plans, by asking each artifact's format."""

import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

import weightsmith
from weightsmith.engine.project.own_code import code_digest
from weightsmith.engine.project.plan import MODEL_LIBRARIES, Plan, RecipePlan
from weightsmith.formats.base import Format
from weightsmith.formats.registry import BUILT_IN, format_of, installed_formats, runs_other_code
from weightsmith.models.kinds import registry as kinds
from weightsmith.recipes.recipe import Recipe
from weightsmith.schema.job import Job, OtherPython
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json
from weightsmith.storage.libraries import canonical, library_version

_MODELS = Path(weightsmith.__file__).with_name("models")
_MODEL_CODE = tuple(f"weightsmith.models.{module.name}" for module in pkgutil.iter_modules([str(_MODELS)]))
_CHECK_CODE = ("weightsmith.formats.checks", "weightsmith.engine.run.execute")
# These packages are hashed separately, so that a change to one rebuilds only the artifacts that run it.
_APART: tuple[str, ...] = ("weightsmith.models", "weightsmith.formats.checks", "weightsmith.formats.registry")
# Viewers only read finished files, so their code makes no artifact stale.
_APART += ("weightsmith.formats.viewer",)


def plan_recipe(recipe: Recipe, stem: str, toolchains: Mapping[str, OtherPython]) -> RecipePlan:
    plans = {name: plan_job(job, toolchains.get(job.format)) for name, job in recipe.jobs.items()}
    return RecipePlan(recipe.name, stem, recipe.default, plans)


def plan_job(job: Job, toolchain: OtherPython | None = None) -> Plan:
    if toolchain:
        names = ("python", *format_of(job).libraries())
        versions = {name: toolchain.versions.get(canonical(name)) for name in names}
        job = msgspec.structs.replace(job, toolchain=OtherPython(toolchain.path, versions))
    format_, spec = format_of(job), job.spec
    uses = format_.uses()
    uses_model = uses.model or (uses.weights and job.parent is None and spec.source == "model")
    compares = spec.has_model and format_.can_run()
    data, deps = spec.data_files, spec.deps or ()
    labels = spec.label_files if format_.options.check.accuracy_drop is not None else []
    build_files = [
        *format_.input_files(),
        *(deps if uses_model or format_.runs_a_program or not compares else ()),
        *(data if uses.inputs else ()),
    ]
    kind = kinds.kind_class(spec.kind_name) if spec.kind else None
    uses_kind = kind is not None and (uses.kind or uses_model or uses.inputs)
    model_libraries = (*MODEL_LIBRARIES, *(kind.libraries if kind else ()))
    build_tools = _tool_versions(format_) | _versions(model_libraries if uses_model else ())
    build_tools["weightsmith:format"] = _format_code(format_)
    check_tools = _versions(model_libraries if compares else ())
    check_tools["weightsmith:checks"] = code_digest(_CHECK_CODE, _APART)
    # This code is hashed separately, so that a new option that uses it is not reported as changed code.
    if uses.weights and format_.parent:
        build_tools["weightsmith:reader"] = _format_code(format_.parent)
    if uses_model or uses.inputs:
        build_tools["weightsmith:model"] = code_digest(_MODEL_CODE)
    if compares:
        check_tools["weightsmith:model"] = code_digest(_MODEL_CODE)
    if kind and uses_kind:
        build_tools["weightsmith:kind"] = _kind_code(spec.kind_name)
    if kind and compares:
        check_tools["weightsmith:kind"] = _kind_code(spec.kind_name)
    plan = Plan(
        job=job,
        digest=weightsmith.__version__,
        uses_weights=uses.weights,
        uses_model=uses_model,
        uses_inputs=uses.inputs,
        uses_source_file=uses.source_file,
        compares=compares,
        needs_worker=uses_model
        or uses.inputs
        or compares
        or (uses_kind and spec.kind_name not in kinds.BUILT_IN)
        or any(runs_other_code(f.job.format) for f in _line(format_)),
        build_files=list(dict.fromkeys(build_files)),
        check_files=[
            file for file in dict.fromkeys([*deps, *data, *labels]) if compares and file not in build_files
        ],
        build_tools=build_tools,
        check_tools=check_tools,
        uses_kind=uses_kind,
    )
    return msgspec.structs.replace(plan, digest=digest_bytes(msgspec.msgpack.encode(plan)))


def plugin_files(recipe: Recipe) -> list[str]:
    """The modules that define this recipe's formats and kind from other packages."""
    formats = (format_of(job) for job in recipe.jobs.values() if job.format not in BUILT_IN)
    names = {job.spec.kind_name for job in recipe.jobs.values()} - {"", *kinds.BUILT_IN}
    classes: list[type] = [*map(type, formats), *map(kinds.kind_class, names)]
    return [file for each in classes for file in _class_files(each)]


def _line(format_: Format[Any]) -> list[Format[Any]]:
    """A format and the one that it reads, whose code runs too."""
    return [format_, *([format_.parent] if format_.parent else [])]


def _versions(libraries: Sequence[str]) -> dict[str, str | None]:
    return {f"library:{name}": library_version(name) for name in sorted(set(libraries))}


def _tool_versions(format_: Format[Any]) -> dict[str, str | None]:
    """The same versions give the same facts, whichever Python holds them."""
    if (toolchain := format_.job.toolchain) is None:
        return _versions(format_.libraries())
    facts = {}
    for name, version in toolchain.versions.items():
        if name in MODEL_LIBRARIES and version != library_version(name):
            facts[f"library:{name} ({format_.job.format} toolchain)"] = version
        elif name != "python":
            facts[f"library:{name}"] = version
    return facts


def _format_code(format_: Format[Any]) -> str:
    modules = (base.__module__ for base in type(format_).__mro__)
    # An export is traced and chosen on the checks' cases, so their code can change its bytes.
    is_export = format_.is_graph() and not format_.runs_a_program
    apart = _APART if is_export else (*_APART, "weightsmith.checks")
    own = code_digest(tuple(module for module in modules if module.startswith("weightsmith.")), apart)
    name = format_.job.format
    if name in BUILT_IN:
        return own
    plugin = [digest_file(Path(file)) for file in _class_files(type(format_))]
    return digest_json([own, library_version(installed_formats()[name][1]), plugin])


def _kind_code(name: str) -> str:
    kind = kinds.kind_class(name)
    modules = (base.__module__ for base in kind.__mro__)
    own = code_digest(tuple(module for module in modules if module.startswith("weightsmith.")))
    if name in kinds.BUILT_IN:
        return own
    plugin = [digest_file(Path(file)) for file in _class_files(kind)]
    return digest_json([own, library_version(kinds.installed_kinds()[name][1]), plugin])


def _class_files(kind: type) -> list[str]:
    modules = (base.__module__ for base in kind.__mro__ if not base.__module__.startswith("weightsmith."))
    files = (
        getattr(sys.modules[name], "__file__", None)
        for name in modules
        if name not in sys.stdlib_module_names
    )
    return [file for file in dict.fromkeys(files) if file]
