"""The texts, images and sounds that the key `samples` names, and batches for a model that takes images."""

import csv
import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
import torch

from weightsmith.errors import WeightsmithError, listing, missing_extra, suggestion
from weightsmith.models.data import open_image
from weightsmith.models.inputs import Tensors
from weightsmith.models.kinds.base import Batches, Shapes
from weightsmith.schema.kind import SampleFiles
from weightsmith.storage.paths import expand
from weightsmith.tensors.tensor import Array

Medium = Literal["text", "images", "audio"]

# From an image of Pillow's, and the height and width that the input has, to that input.
Preprocess = Callable[[Any, tuple[int, int]], torch.Tensor]

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", *_JSON)
_NOISE_IMAGES = 8


class ImageBatches(Batches):
    """For a model that takes one batch of images. Without samples, noise goes through its preprocessing."""

    def __init__(self, name: str, samples: SampleFiles | None, root: Path, preprocess: Preprocess) -> None:
        self._name = name
        self._root = root
        self._preprocess = preprocess
        self.files = sample_files(samples, "images", root)
        self.count = len(self.files) or _NOISE_IMAGES
        self.is_real = bool(self.files)

    def make(self, rows: Sequence[int], shapes: Shapes) -> Tensors:
        channels, height, width = shapes[self._name][-3:]
        mode = "L" if channels == 1 else "RGB"
        images = [self._image(row, height, width).convert(mode) for row in rows]
        return {self._name: torch.stack([self._preprocess(image, (height, width)) for image in images])}

    def _image(self, row: int, height: int, width: int) -> Any:
        if self.is_real:
            return open_image(self.files[row], self._root)
        from PIL import Image

        noise = np.random.RandomState(row).randint(256, size=(height, width, 3), dtype=np.uint8)
        return Image.fromarray(noise)


def sample_files(samples: SampleFiles | None, medium: Medium, root: Path) -> list[str]:
    """The image or sound files, sorted. A file manager's hidden ones don't count."""
    if samples is None:
        return []
    pattern = _sample_path(samples, medium)
    files = [file for file in expand(pattern, root) if not PurePosixPath(file).name.startswith(".")]
    if not files:
        raise WeightsmithError(f"samples.{medium}: '{pattern}' matches no file")
    return files


def read_texts(samples: SampleFiles | None, root: Path) -> list[tuple[str, ...]]:
    """Each sample's text, or its pair of texts."""
    if samples is None:
        return []
    path = _sample_path(samples, "text")
    if samples.column:
        rows = _read_columns(path, samples.column, root, "samples.column")
        texts = [tuple(str(cell) for cell in row) for row in rows]
    elif path.lower().endswith(_TABLES):
        raise WeightsmithError(f"samples: {path} is a table, so say with `column` where its text is")
    else:
        texts = [(line.strip(),) for line in _read_text(path, root).split("\n") if line.strip()]
    if not any(any(sample) for sample in texts):
        raise WeightsmithError(f"samples.text: {path} holds no samples")
    return texts


def read_labels(samples: SampleFiles, column: str, classes: Mapping[str, int], root: Path) -> Array:
    """Each sample's class index, from a column of indices or of class names in any letter case."""
    by_folded_name = {name.casefold(): index for name, index in classes.items()}

    def index_of(cell: Any) -> int:
        if isinstance(cell, bool):
            cell = int(cell)
        text = str(cell).strip()
        if text in classes:
            return classes[text]
        if text.casefold() in by_folded_name:
            return by_folded_name[text.casefold()]
        digits = text.removesuffix(".0")
        if digits.removeprefix("-").isdecimal() and (not classes or int(digits) <= max(classes.values())):
            return int(digits)
        message = f"labels: '{text[:60]}' in {samples.path} is no class of the model."
        if classes:
            known = (f"{index} ({name})" for name, index in classes.items())
            message += f" Its classes are {listing(known, 12)}."
        raise WeightsmithError(message)

    return np.array([index_of(cell) for (cell,) in _read_columns(samples.path, [column], root, "labels")])


def read_sound(file: str, root: Path, rate: int) -> Array:
    """A sound file as one channel of float32, at this sampling rate."""
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise missing_extra("reading sound", error.name or "soundfile", "audio") from None
    try:
        frames, file_rate = soundfile.read(root / file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", "")
        raise WeightsmithError(f"{file} can't be read as sound. {cause}") from error
    if not len(frames):
        raise WeightsmithError(f"{file} holds no sound")
    sound: Array = frames.mean(axis=1)
    if file_rate == rate:
        return sound
    return np.asarray(soxr.resample(sound, file_rate, rate))


def _sample_path(samples: SampleFiles, medium: Medium) -> str:
    """The recipe's path or glob for the medium that the model takes."""
    path: str | None = getattr(samples, medium)
    if path is None:
        raise WeightsmithError(f"samples: this model takes {medium}, so write `samples: {{{medium}: ...}}`")
    return path


def _read_text(path: str, root: Path) -> str:
    try:
        return (root / path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise WeightsmithError(f"samples.text: {path} is not UTF-8. Save it with that encoding.") from None
    except OSError as error:
        raise WeightsmithError(f"samples.text: {path} can't be read as one file: {error.strerror}") from None


def _read_columns(path: str, names: Sequence[str], root: Path, key: str) -> list[tuple[Any, ...]]:
    """Each row's cells in these columns of a table. `key` is where the recipe names them."""
    text = _read_text(path, root)
    try:
        records = _json_records(text) if path.lower().endswith(_JSON) else _csv_records(text, path)
    except (ValueError, csv.Error) as error:
        raise WeightsmithError(f"samples.text: {path} can't be read: {error}") from None
    for number, record in enumerate(records, 1):
        for name in names:
            if name not in records[0]:
                raise WeightsmithError(f"{key}: {path} has no column '{name}'.{suggestion(name, records[0])}")
            if not isinstance(record.get(name), str | int | float):
                raise WeightsmithError(f"{key}: row {number} of {path} has no text or number for '{name}'")
    return [tuple(record[name] for name in names) for record in records]


def _json_records(text: str) -> list[dict[str, Any]]:
    """The objects in a JSON array, or in JSON Lines."""
    is_array = text.lstrip().startswith("[")
    records: list[Any] = json.loads(text) if is_array else _json_lines(text)
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("each sample must be an object")
    return records


def _json_lines(text: str) -> list[Any]:
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            values.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: {error.msg}") from None
    return values


def _csv_records(text: str, path: str) -> list[dict[str, Any]]:
    """The rows of a table with a header, apart from the blank ones."""
    header = text.partition("\n")[0]
    # Spreadsheets write semicolons where the comma is the decimal sign.
    delimiter = max(",\t;", key=header.count)
    # In tab-separated data sets a quotation mark is part of the text.
    quoting: Any = csv.QUOTE_NONE if path.lower().endswith(".tsv") else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.DictReader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    reader.fieldnames = [name.strip() for name in reader.fieldnames or ()]
    records = []
    for record in reader:
        if None in record:
            raise ValueError(
                f"line {reader.line_num} has more cells than the header. Put its text in quotes."
            )
        if any(cell and cell.strip() for cell in record.values()):
            records.append(record)
    return records
