"""Which class each label stands for. A label that matches none, or that could mean two, is an error."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError, listing
from weightsmith.tensors.tensor import Array

# How R, pandas, spreadsheets and JSON write that a value is missing.
_MISSING = {"", "na", "<na>", "n/a", "#n/a", "nan", "none", "null"}
# pandas and NumPy write 1.0 and 1.0e+00, and a spreadsheet may show decimals after a comma.
_NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d*|,\d\d?)?(e[+-]?\d\d?)?", re.IGNORECASE)
_TRUTH_VALUES = {"false": 0, "true": 1}
_USE_INDEXES = "set `labels` to a .npy file with each sample's class index"


@dataclass(frozen=True)
class Classes:
    """What is known of a model's classes."""

    count: int | None
    # Each class's index, by its name.
    names: Mapping[str, int] = field(default_factory=dict)

    def named(self, label: str) -> int | None:
        """The class of this name, in any letter case that leaves no doubt."""
        if label in self.names:
            return self.names[label]
        return self._by_plain_name.get(_plain(label))

    def numbered(self, label: str) -> int | None:
        """The class that has this index."""
        number = _whole_number(label)
        if number is None or number < 0 or (self.count is not None and number >= self.count):
            return None
        return number

    def mismatch(self, labels: Iterable[str], advice: str = "") -> WeightsmithError:
        """The error for labels that match no class."""
        strays = list(labels)
        verb = "is" if len(strays) == 1 else "are"
        if self.names:
            known = listing((f"{index} ({name})" for name, index in self.names.items()), 12)
        elif self.count is None:
            known = "numbered from 0"
        else:
            known = f"0 to {self.count - 1}"
        return WeightsmithError(
            f"labels: {listing(strays, 8)} {verb} no class of the model. Its classes are {known}. "
            + (advice or "Correct those labels, or leave their samples out.")
        )

    @cached_property
    def _by_plain_name(self) -> dict[str, int]:
        uses = Counter(map(_plain, self.names))
        return {_plain(name): index for name, index in self.names.items() if uses[_plain(name)] == 1}


def column_labels(column: Mapping[str, Any], path: str, classes: Classes) -> Array:
    """Each row's class, from a table's cells by their places. They hold names, indexes or truth values."""
    labels = {place: str(cell).strip() if cell is not None else "" for place, cell in column.items()}
    distinct = list(dict.fromkeys(labels.values()))
    by_name = {label: index for label in distinct if (index := classes.named(label)) is not None}
    by_index = {label: index for label in distinct if (index := classes.numbered(label)) is not None}
    by_truth = {}
    if classes.count in (2, None):
        by_truth = {
            label: _TRUTH_VALUES[label.lower()] for label in distinct if label.lower() in _TRUTH_VALUES
        }
    indexes = by_truth | by_index | by_name

    unknown = {place: label for place, label in labels.items() if label not in indexes}
    if missing := [place for place, label in unknown.items() if label.lower() in _MISSING]:
        raise WeightsmithError(
            f"labels: {path} has no label in {listing(missing)}. Give each sample one, or remove its row."
        )
    if unknown:
        first_places: dict[str, str] = {}
        for place, label in unknown.items():
            first_places.setdefault(label, place)
        raise classes.mismatch(f"'{label[:60]}' ({path}, {place})" for label, place in first_places.items())

    doubtful = [label for label, index in by_name.items() if _whole_number(label) not in (None, index)]
    are_names = len(by_name) == len(distinct) > len(by_index)
    if doubtful and by_index and not are_names:
        label = doubtful[0]
        raise WeightsmithError(
            f"labels: '{label}' in {path} is the name of class {by_name[label]}, but the column's numbers "
            f"could also be indexes, and it doesn't settle which. To say it, {_USE_INDEXES}."
        )
    return np.array([indexes[label] for label in labels.values()])


def folder_labels(files: Sequence[str], classes: Classes) -> Array:
    """Each file's class: the one that its folder is named after, or else the folder's place when sorted."""
    folders = _class_folders(files)
    places = {name: place for place, name in enumerate(sorted(set(folders)))}
    by_name = {name: index for name in places if (index := classes.named(name)) is not None}
    if len(by_name) == len(places):
        return np.array([by_name[name] for name in folders])

    if any(index != places[name] for name, index in by_name.items()):
        raise classes.mismatch(
            (f"the folder '{name}'" for name in places if name not in by_name),
            f"Other folders are named after classes, so name them all so, or {_USE_INDEXES}.",
        )
    if classes.count not in (None, len(places)):
        remedy = "Name them after the model's classes" if classes.names else "Give each class a folder"
        raise WeightsmithError(
            f"labels: there are {len(places)} folders with samples ({listing(places)}) for the model's "
            f"{classes.count} classes, so their order doesn't tell which is which. "
            f"{remedy}, or {_USE_INDEXES}."
        )
    if all(classes.numbered(name) is not None for name in places) and classes.count is not None:
        for name, place in places.items():
            if classes.numbered(name) != place:
                raise WeightsmithError(
                    f"labels: the folder '{name}' may be the class of that number, or class {place}, as "
                    "ImageFolder sorts it. For the first, pad the folders' names with zeros. For the second, "
                    f"{_USE_INDEXES}."
                )
    return np.array([places[name] for name in folders])


def counted_labels(labels: Array, classes: Classes, is_per_sample: bool) -> Array:
    """Which of these class indexes count. Only pixels and tokens can be marked as ignored."""
    if labels.dtype.kind == "f" and (labels != np.round(labels)).any():
        raise WeightsmithError("labels: they must be whole numbers, the index of each sample's class")
    is_class = labels >= 0
    if classes.count is not None:
        is_class &= labels < classes.count
    strays = np.unique(labels[~is_class]).tolist()
    advice = ""
    if not is_per_sample:
        strays = [label for label in strays if label not in (-100, 255)]
        advice = "Correct those labels, or write -100 for the pixels or tokens to ignore."
    if strays:
        raise classes.mismatch((f"{label:.0f}" for label in strays), advice)
    return is_class


def _class_folders(files: Sequence[str]) -> Sequence[str]:
    """As in ImageFolder, the classes are the first folders in which the files' paths differ."""
    for names in zip(*(PurePosixPath(file).parts[:-1] for file in files), strict=False):
        if len(set(names)) > 1:
            return names
    raise WeightsmithError("labels: `folders` needs the images in a folder for each class")


def _whole_number(label: str) -> int | None:
    if not _NUMBER.fullmatch(label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None


def _plain(name: str) -> str:
    """One spelling for the ways in which tables write the same name or number."""
    number = _whole_number(name)
    return name.casefold() if number is None else str(number)
