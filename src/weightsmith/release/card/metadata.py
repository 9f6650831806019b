"""The card's front matter: what the sources' cards and the artifacts show to be true of every model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.formats.snippets import HUB_LIBRARIES, LANGUAGE_FORMATS, is_native
from weightsmith.models.kinds.snippets import library_of, task_of
from weightsmith.models.kinds.transformers.tasks import ALIASES
from weightsmith.release.card.artifacts import folder_of
from weightsmith.release.manifest import Origin, Release
from weightsmith.release.overview import ShownModel
from weightsmith.storage.model_cards import GATING_PREFIX, LICENSE_KEYS, LIST_KEYS, texts_in

Metadata = dict[str, Any]

# The names that `kind.task` takes and that the Hub has too, where they say more than the task they stand for.
_HUB_ALIASES = (
    "sentence-similarity", "image-feature-extraction", "zero-shot-classification", "translation",
    "summarization", "image-text-to-text",
)  # fmt: skip


def release_metadata(release: Release, models: Sequence[ShownModel], folder: Path) -> Metadata:
    """The generated front matter. The artifacts' configurations are read from `folder`."""
    each = [_model_metadata(release, model, folder) for model in models]
    metadata = _license(release, each)
    for key in ("library_name", "pipeline_tag"):
        metadata |= _agreed(each, [key])
    if base := _agreed(each, ["base_model"]):
        metadata |= base | _agreed(each, ["base_model_relation"])
    for key in LIST_KEYS:
        if shared := [
            item for item in each[0].get(key, ()) if all(item in other.get(key, ()) for other in each)
        ]:
            metadata[key] = shared
    gating_keys = dict.fromkeys(key for other in each for key in other if key.startswith(GATING_PREFIX))
    return metadata | _agreed(each, list(gating_keys))


def kind_in(recipe: Mapping[str, Any]) -> Mapping[str, Any]:
    """A recorded recipe's `kind`. It is empty if there is none."""
    return recipe.get("kind") or {}


def _model_metadata(release: Release, model: ShownModel, folder: Path) -> Metadata:
    recorded = release.models[model.name]
    origins = [origin for origin in recorded.origins or () if origin.role != "files"]
    kind = kind_in(recorded.recipe)
    digests = {file.path: file.sha256 for file in release.files}
    metadata = _model_license(origins, digests) | _base_model(origins, model)
    metadata["library_name"] = _library(model, kind, folder)
    metadata["pipeline_tag"] = _task(origins, model, kind, folder)
    for key in LIST_KEYS:
        metadata[key] = list(
            dict.fromkeys(item for origin in origins for item in origin.metadata.get(key, ()))
        )
    gated = (_gating(origin.metadata) for origin in origins)
    metadata |= next(filter(None, gated), {})
    return {key: value for key, value in metadata.items() if value}


def _agreed(each: Sequence[Metadata], keys: Sequence[str]) -> Metadata:
    """These keys, if all of them are the same everywhere."""
    first, *others = ({key: metadata[key] for key in keys if key in metadata} for metadata in each)
    return first if all(other == first for other in others) else {}


def _gating(metadata: Metadata) -> Metadata:
    return {key: value for key, value in metadata.items() if key.startswith(GATING_PREFIX)}


def _shared_license(each: Sequence[Metadata]) -> Metadata:
    """The licence keys that hold for all. Two licences that are both called `other` need not be one."""
    shared = _agreed(each, ["license"])
    if not shared:
        return {}
    if shared["license"] == "other":
        return _agreed(each, LICENSE_KEYS)
    return shared | _agreed(each, ["license_name"]) | _agreed(each, ["license_link"])


def _model_license(origins: Sequence[Origin], digests: Mapping[str, str]) -> Metadata:
    """The licence of all the model's parts. An adapter that has none of its own leaves its base's."""
    of_checkpoints = {
        digests[path] for origin in origins if origin.role == "checkpoint" for path in origin.files
    }
    deciding = []
    for origin in origins:
        has_own_files = not of_checkpoints.issuperset(digests[path] for path in origin.files)
        if origin.role == "checkpoint" or "license" in origin.metadata or has_own_files:
            deciding.append(origin.metadata)
    return _shared_license(deciding) if deciding else {}


def _license(release: Release, each: Sequence[Metadata]) -> Metadata:
    """The release's licence. The Hub takes a link to the web, or to a file at the top of the repository."""
    metadata = _shared_license(each)
    link = str(metadata.get("license_link", "")).removeprefix("./")
    at_the_top = [path for path in release.licenses if "/" not in path]
    if link in at_the_top:
        return metadata | {"license_link": link}
    if re.match(r"https?://", link):
        return metadata
    metadata.pop("license_link", None)
    if metadata.get("license") != "other":
        return metadata
    usual = [name for name in ("LICENSE", "LICENSE.md") if name in at_the_top]
    if usual:
        return metadata | {"license_link": usual[0]}
    # Nothing shows that they are one licence.
    if len(each) > 1 and "license_name" not in metadata:
        return {}
    return metadata


def _base_model(origins: Sequence[Origin], model: ShownModel) -> Metadata:
    """The repositories on the Hub that the weights come from, and how."""
    checkpoints = [origin for origin in origins if origin.role == "checkpoint"]
    adapters = [origin for origin in origins if origin.role == "adapter"]
    ids = list(dict.fromkeys(origin.hub_id for origin in checkpoints if origin.hub_id))
    if ids and len({origin.hub_id for origin in checkpoints}) > 1:
        return {"base_model": ids, "base_model_relation": "merge"}
    if adapters:
        # The Hub's `adapter` is for weights that still need their base. These have been merged into it.
        named = (texts_in(origin.metadata.get("base_model")) for origin in (*adapters, *checkpoints))
        bases = ids or next(filter(None, named), [])
        return {"base_model": bases[0], "base_model_relation": "finetune"} if len(bases) == 1 else {}
    if ids:
        return {"base_model": ids[0], "base_model_relation": "quantized" if _loses_precision(model) else None}
    if not checkpoints:
        return {}
    # A model that is not on the Hub stays what its card says that it is.
    stated = [origin.metadata for origin in checkpoints]
    base = _agreed(stated, ["base_model"])
    return base | _agreed(stated, ["base_model_relation"]) if base else {}


def _loses_precision(model: ShownModel) -> bool:
    return any(
        artifact.options.get("quantize") or artifact.options.get("dtype") not in (None, "float32", "float64")
        for artifact in model.lineage
    )


def _library(model: ShownModel, kind: Mapping[str, Any], folder: Path) -> str | None:
    """The kind's library if that opens one of the artifacts, and otherwise that of the most usable format."""
    for artifact in model.artifacts:
        if is_native(artifact.options) and (library := library_of(folder_of(model, artifact, kind, folder))):
            return library
    formats = {artifact.format for artifact in model.artifacts}
    return next((library for name, library in HUB_LIBRARIES.items() if name in formats), None)


def _task(origins: Sequence[Origin], model: ShownModel, kind: Mapping[str, Any], folder: Path) -> str | None:
    """The recipe's task comes first. A fine-tune may have another task than its base's card names."""
    shown = (task_of(folder_of(model, artifact, kind, folder)) for artifact in model.artifacts)
    of_files = next(filter(None, shown), None)
    if of_files is None and any(artifact.format in LANGUAGE_FORMATS for artifact in model.artifacts):
        of_files = "text-generation"
    adapters = [origin for origin in origins if origin.role == "adapter"]
    stated = [origin.metadata for origin in adapters or origins]
    of_cards = _agreed(stated, ["pipeline_tag"]).get("pipeline_tag") if stated else None
    if not isinstance(of_cards, str):
        of_cards = None
    asked = kind.get("task") if kind.get("name") == "transformers" else None
    if not asked:
        return of_cards or of_files
    if ALIASES.get(of_cards or "", of_cards) == ALIASES.get(asked, asked):
        return of_cards
    task: str = asked if asked in _HUB_ALIASES else ALIASES.get(asked, asked)
    # The Hub has dropped this name.
    return None if task == "text2text-generation" else task
