"""A model of several components, in the layout of a diffusers pipeline.

model_index.json lists the components, and each has a subfolder with its own weights and configuration. As one
checkpoint, a component's tensors are named COMPONENT.NAME.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.folders import customary_entry, is_customary, no_such_variant
from weightsmith.checkpoints.limits import read_json
from weightsmith.checkpoints.tree import children
from weightsmith.errors import WeightsmithError, listing

T = TypeVar("T")

INDEX = "model_index.json"


def has_components(folder: Path) -> bool:
    if not (folder / INDEX).is_file():
        return False
    return lists_components(
        [file.relative_to(folder).as_posix() for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    )


def lists_components(names: Collection[str]) -> bool:
    """Whether a folder with these files, also in subfolders, is read by component.

    The first pipelines had their only model's files at the top. Such a folder is that model's checkpoint.
    """
    weights = [name for name in names if is_customary(name.rpartition("/")[2])]
    return INDEX in names and (not weights or any("/" in name for name in weights))


def read_index(file: Path) -> dict[str, Any]:
    """Parse a model_index.json."""
    return read_json(file, "bytes for an index of components")


def listed_classes(index: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that is present, with or without weights, in sorted order."""
    classes = {}
    for name, value in sorted(index.items()):
        match value:
            # A name is a constructor's argument, so it can't lead out of the folder.
            case [str(library), str(class_name)] if name.isidentifier() and not name.startswith("_"):
                classes[name] = library, class_name
    return classes


def component_folders(folder: Path) -> list[Path]:
    """The subfolders in which a model's weights may be. Empty unless it has components."""
    if not (folder / INDEX).is_file():
        return []
    return [folder / name for name in listed_classes(read_index(folder / INDEX))]


def component_entries(
    folder: Path, variant: str | None, names_in: Callable[[str], Iterable[str]] | None = None
) -> dict[str, str]:
    """For each component that has weights, the path of their file or index, relative to the folder.

    As in diffusers, a component without the variant takes its plain file. `names_in` lists a component's
    files, if they are not on this machine.
    """
    entries = {}
    has_variant = False
    for subfolder in component_folders(folder):
        names = list(names_in(subfolder.name)) if names_in else _names_on_disk(subfolder)
        of_variant = customary_entry(subfolder, names, variant) if variant else None
        has_variant |= of_variant is not None
        if entry := of_variant or customary_entry(subfolder, names, None):
            entries[subfolder.name] = f"{subfolder.name}/{entry}"
    if not entries:
        raise WeightsmithError(
            f"{folder} has a {INDEX}, but none of its components has weights. Download them too. For a "
            "single-file checkpoint, give that file's path, and this folder under `kind.files`."
        )
    if variant and not has_variant:
        raise no_such_variant(folder, variant, entries.values())
    return entries


def join_components(folder: Path, components: dict[str, Checkpoint]) -> Checkpoint:
    """One checkpoint of all the components' tensors."""
    tree: dict[str, Any] = {}
    for component, checkpoint in components.items():
        if checkpoint.part:
            raise WeightsmithError(f"{checkpoint.path} {checkpoint.part}")
        tree |= {f"{component}.{name}": value for name, value in children(checkpoint.tree).items()}
    files = [folder / INDEX, *(file for each in components.values() for file in each.files)]
    classes = sorted({name for each in components.values() for name in each.classes})
    return Checkpoint(folder, "components", tuple(files), tree, tuple(classes), components=components)


def of_component(values: Mapping[str, T], component: str) -> dict[str, T]:
    """Those of a model's tensors that belong to a component, under its own names for them."""
    prefix = f"{component}."
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def components_of(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """The components that these tensors belong to. Raises for one that belongs to none of the `known`."""
    found = dict.fromkeys(name.partition(".")[0] for name in names)
    if unknown := sorted(found.keys() - set(known)):
        raise WeightsmithError(
            f"{INDEX} lists no component {listing(map(repr, unknown))}, but tensors are named after that. "
            "Each name must start with its component's, as `unet.` does."
        )
    return list(found)


def _names_on_disk(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    return os.listdir(folder)
