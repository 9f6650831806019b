"""The report on two releases: their models, artifacts and documents."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.inspection.diff import SCHEMA_VERSION
from weightsmith.inspection.files import FileGroup, Row, compare_groups, compare_texts, group_files, read_text
from weightsmith.inspection.values import Change, value_changes
from weightsmith.release.card.own_card import BEGIN, END
from weightsmith.release.diff.checks import check_changes
from weightsmith.release.diff.opening import OpenRelease, is_release, open_release
from weightsmith.release.manifest import (
    CARD,
    CHECKSUMS,
    MANIFEST,
    PROVENANCE,
    REPORT,
    SIGNATURE,
    SIGNATURE_FILES,
    File,
)
from weightsmith.schema.source import Source

KIND = "releases"
INPUT_KINDS = ("sources", "code", "data")
# These keys of the release's manifest are compared in another way, or not at all. The recorded recipes have
# the effect of the overrides.
_RELEASE_KEYS = ("schema_version", "version", "overrides", "models", "files", "licenses", "card")
# The release's manifest repeats these keys of an artifact's, or they follow from its files.
_ARTIFACT_KEYS = ("files", "options", "model", "libraries", "checks", "warnings", "notes", "tensors_digest")


def diff_releases(a: Path, b: Path, names: tuple[str, str]) -> dict[str, Any]:
    """A report whose `equal` says that two releases differ in nothing but their versions' names.

    Every file is first hashed, so the report never rests on a manifest that is out of date.
    """
    for path, name, other in ((a, names[0], names[1]), (b, names[1], names[0])):
        if not path.exists():
            raise WeightsmithError(f"{name} does not exist")
        if not is_release(path):
            raise WeightsmithError(
                f"{other} is a release and {name} is not, so they can't be compared. "
                "Name two releases, or one of the artifacts inside the release."
            )
    with open_release(a, names[0]) as first, open_release(b, names[1]) as second:
        models = {name: _model(name, first, second) for name in first.release.models | second.release.models}
        are_models_same = all(each["change"] == "same" for each in models.values())
        documents = _documents(first, second, are_models_same)
        settings = value_changes(*(_without(each.manifest, _RELEASE_KEYS) for each in (first, second)))
        sizes = [_size_of(first), _size_of(second)]
    artifacts = {
        f"{name}:{artifact}": row
        for name, model in models.items()
        for artifact, row in model["artifacts"].items()
    }
    return {
        "schema_version": SCHEMA_VERSION,
        "kind": KIND,
        "a": names[0],
        "b": names[1],
        "versions": [first.release.version, second.release.version],
        "sizes": sizes,
        "equal": not (documents or settings) and are_models_same,
        "same_files": all(row["same_files"] for row in artifacts.values()),
        "worse": [
            {"task": task, **change}
            for task, row in artifacts.items()
            for change in row["checks"]
            if change["worse"]
        ],
        "models": models,
        "documents": documents,
        "settings": settings,
    }


def _size_of(side: OpenRelease) -> int:
    unlisted = sum((side.folder / name).stat().st_size for name in (MANIFEST, CHECKSUMS))
    return unlisted + sum(file.size for file in side.release.files)


def _model(name: str, a: OpenRelease, b: OpenRelease) -> dict[str, Any]:
    model_a, model_b = (each.manifest["models"].get(name) for each in (a, b))
    artifact_names = dict.fromkeys(key for model in (model_a, model_b) if model for key in model["artifacts"])
    artifacts = {key: _artifact(name, key, a, b) for key in artifact_names}
    if model_a is None or model_b is None:
        return {"change": "added" if model_b else "removed", "artifacts": artifacts}

    inputs_a, inputs_b = (each.release.models[name].inputs for each in (a, b))
    recipe_a, recipe_b = _comparable_recipes(model_a["recipe"], model_b["recipe"], artifacts)
    others = (_without(model, ("recipe", "inputs", "artifacts")) for model in (model_a, model_b))
    found = {
        "recipe": _recipe_changes(recipe_a, recipe_b),
        **{kind: _input_changes(getattr(inputs_a, kind), getattr(inputs_b, kind)) for kind in INPUT_KINDS},
        "libraries": value_changes(inputs_a.libraries, inputs_b.libraries),
        "environment": value_changes(
            *(dict.fromkeys(each.environment, "read") for each in (inputs_a, inputs_b))
        ),
        "about": [change for change in value_changes(*others) if not _is_empty_on_one_side(change)],
    }
    is_same = not any(found.values()) and all(row["change"] == "same" for row in artifacts.values())
    return {"change": "same" if is_same else "changed", **found, "artifacts": artifacts}


def _artifact(model: str, name: str, a: OpenRelease, b: OpenRelease) -> dict[str, Any]:
    manifest_a, manifest_b = (_manifest_of(model, name, each) for each in (a, b))
    files_a, files_b = (_files_of(model, name, each) for each in (a, b))
    row: dict[str, Any] = {
        "formats": [manifest and manifest["format"] for manifest in (manifest_a, manifest_b)],
        "sizes": [sum(file.size for file in files) if files else None for files in (files_a, files_b)],
        "same_files": files_a == files_b,
        "files": [],
        "options": [],
        "checks": [],
        "manifest": [],
    }
    if manifest_b is None:
        return {"change": "removed", **row}
    row["checks"] = check_changes(manifest_a, manifest_b)
    if manifest_a is None:
        return {"change": "added", **row}

    recipes = (each.release.models[model].recipe for each in (a, b))
    row["options"] = _recipe_changes(*(_with_defaults(recipe["artifacts"][name]) for recipe in recipes))
    if row["same_files"]:
        rest = value_changes(*(_without(manifest, _ARTIFACT_KEYS) for manifest in (manifest_a, manifest_b)))
        if not row["checks"]:
            rest += value_changes(*(each.manifest["models"][model]["artifacts"][name] for each in (a, b)))
        row["manifest"] = [change for change in rest if not _is_empty_on_one_side(change)]
    else:
        row["files"] = _changed_files(model, (a, b), (files_a, files_b))
    is_same = row["same_files"] and not (row["options"] or row["checks"] or row["manifest"])
    return {"change": "same" if is_same else "changed", **row}


def _manifest_of(model: str, name: str, side: OpenRelease) -> dict[str, Any] | None:
    models = side.release.models
    if model not in models or name not in models[model].artifacts:
        return None
    manifest: dict[str, Any] = json.loads((side.folder / models[model].artifacts[name].manifest).read_bytes())
    return manifest


def _files_of(model: str, name: str, side: OpenRelease) -> set[File]:
    models = side.release.models
    if model not in models or name not in models[model].artifacts:
        return set()
    paths = set(models[model].artifacts[name].files)
    return {file for file in side.release.files if file.path in paths}


def _changed_files(
    model: str, sides: tuple[OpenRelease, OpenRelease], files: tuple[set[File], set[File]]
) -> list[Row]:
    """The rows for one artifact. A file's name is its path in the model's folder."""
    groups_a, groups_b = (
        group_files(side.folder / model, [file.path.removeprefix(f"{model}/") for file in own])
        for side, own in zip(sides, files, strict=True)
    )
    # The digests have been verified, so these need not be read again.
    same = {sides[0].folder / file.path for file in files[0] & files[1]}
    for name, group in list(groups_a.items()):
        if (
            name in groups_b
            and len(groups_b[name].files) == len(group.files)
            and same.issuperset(group.files)
        ):
            del groups_a[name], groups_b[name]
    _pair_renamed(groups_a, groups_b)
    return compare_groups(groups_a, groups_b)


def _pair_renamed(groups_a: dict[str, FileGroup], groups_b: dict[str, FileGroup]) -> None:
    """Where one model's file has gone and one has come, as with another `file` or format, compare those."""
    gone = [name for name, group in groups_a.items() if group.reader and name not in groups_b]
    come = [name for name, group in groups_b.items() if group.reader and name not in groups_a]
    if len(gone) == len(come) == 1 and groups_a[gone[0]].reader == groups_b[come[0]].reader:
        name = f"{gone[0]} -> {come[0]}"
        groups_a[name], groups_b[name] = groups_a.pop(gone[0]), groups_b.pop(come[0])


def _documents(a: OpenRelease, b: OpenRelease, are_models_same: bool) -> list[Row]:
    """The rows for the card, the licences, the signer's key, and any other file that is no artifact's.

    If the models differ, the card's generated sections are left out, since they would only repeat that.
    """
    groups_a, groups_b = (
        {name: FileGroup(side.folder / name, (side.folder / name,)) for name in _document_names(side)}
        for side in (a, b)
    )
    rows = []
    for row in compare_groups(groups_a, groups_b):
        # Each signature is of other files.
        if row["change"] == "changed" and row["name"] == SIGNATURE:
            continue
        if row["change"] == "changed" and row["name"] == CARD and row["compared"] == "text":
            row |= compare_texts(_card_text(a, are_models_same), _card_text(b, are_models_same))
            if row["equal"]:
                continue
        rows.append(row)
    return rows


def _document_names(side: OpenRelease) -> set[str]:
    # The report and the provenance only repeat the manifests.
    names = {file.path for file in side.release.files} - {PROVENANCE, REPORT}
    for model in side.release.models.values():
        for artifact in model.artifacts.values():
            names -= {artifact.manifest, *artifact.files}
    return names | {name for name in SIGNATURE_FILES if (side.folder / name).is_file()}


def _card_text(side: OpenRelease, with_generated: bool) -> str:
    """The card without the version's name where Weightsmith has put it. The user's text stays as it is."""
    text = read_text(side.folder / CARD) or ""
    if not with_generated and BEGIN in text and END in text:
        return text.partition(BEGIN)[0] + text.rpartition(END)[2]
    return text.replace(f"Release `{side.release.version}`", "Release `VERSION`")


def _input_changes(a: Iterable[File], b: Iterable[File]) -> list[dict[str, Any]]:
    by_path_a, by_path_b = ({file.path: file for file in files} for files in (a, b))
    rows = []
    for path in by_path_a | by_path_b:
        old, new = by_path_a.get(path), by_path_b.get(path)
        if old == new:
            continue
        change = "changed"
        if old is None or new is None:
            change = "added" if new else "removed"
        sides = {
            "sizes": [old and old.size, new and new.size],
            "sha256": [old and old.sha256, new and new.sha256],
        }
        rows.append({"name": path, "change": change, **sides})
    return rows


def _comparable_recipes(
    a: Mapping[str, Any], b: Mapping[str, Any], released: Collection[str]
) -> list[dict[str, Any]]:
    """Both recipes without the released artifacts, which have rows of their own. Their parents stay."""
    recipes = []
    for recipe in (a, b):
        parents = _without(recipe["artifacts"], released)
        source = recipe["source"]
        if isinstance(source, dict):
            source = _over(_defaults(Source), source)
        artifacts = {name: _with_defaults(options) for name, options in parents.items()}
        recipes.append({**recipe, "source": source, "artifacts": artifacts})
    return recipes


def _recipe_changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Change]:
    """Another version of Weightsmith records other keys, which say nothing while they are empty."""
    changes = value_changes(a, b)
    # Below `model` are the constructor's arguments, where even null means something.
    return [change for change in changes if change["key"][0] == "model" or not _is_empty_on_one_side(change)]


def _is_empty_on_one_side(change: Change) -> bool:
    values = [change[side] for side in "ab" if side in change]
    return len(values) == 1 and values[0] in (None, [], {})


def _with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """An artifact's options, with the defaults of those keys that its release didn't have yet."""
    if options["format"] not in BUILT_IN:
        return dict(options)
    return _over(_defaults(format_class(options["format"]).options_type), options)


def _defaults(struct: type[msgspec.Struct]) -> dict[str, Any]:
    fields = [field for field in msgspec.structs.fields(struct) if field.default is not msgspec.NODEFAULT]
    defaults: dict[str, Any] = json.loads(
        msgspec.json.encode({each.encode_name: each.default for each in fields})
    )
    return defaults


def _over(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**defaults, **values}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = _over(defaults[key], value)
    return merged


def _without(data: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in keys}
