"""The texts, images and sounds that the key `samples` names, before any preprocessing."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from weightsmith.errors import WeightsmithError, listing, missing_extra, suggestion
from weightsmith.schema.kind import SampleFiles
from weightsmith.storage.paths import expand
from weightsmith.tensors.tensor import Array

Medium = Literal["text", "images", "audio"]

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", *_JSON)


def sample_path(samples: SampleFiles | None, medium: Medium) -> str | None:
    """The recipe's path or glob for what the model takes, or None if it has no samples."""
    path: str | None = getattr(samples, medium, None)
    if samples is not None and path is None:
        raise WeightsmithError(f"samples: this model takes {medium}, so write `samples: {{{medium}: ...}}`")
    return path


def sample_files(samples: SampleFiles | None, medium: Medium, root: Path) -> list[str]:
    """The image or sound files, sorted. A file manager's hidden ones don't count."""
    if (pattern := sample_path(samples, medium)) is None:
        return []
    files = [file for file in expand(pattern, root) if not PurePosixPath(file).name.startswith(".")]
    if not files:
        raise WeightsmithError(f"samples.{medium}: '{pattern}' matches no file")
    return files


def read_texts(samples: SampleFiles | None, root: Path) -> list[tuple[str, ...]]:
    """Each sample's text, or its pair of texts."""
    if samples is None or (path := sample_path(samples, "text")) is None:
        return []
    if samples.column:
        rows = _columns(path, samples.column, root, "samples.column")
        texts = [tuple(str(cell) for cell in row) for row in rows]
    elif path.lower().endswith(_TABLES):
        raise WeightsmithError(f"samples: {path} is a table, so say with `column` where its text is")
    else:
        texts = [(line.strip(),) for line in _text(path, root).split("\n") if line.strip()]
    if not any(map(any, texts)):
        raise WeightsmithError(f"samples.text: {path} holds no samples")
    return texts


def read_labels(samples: SampleFiles, column: str, classes: Mapping[str, int], root: Path) -> Array:
    """A column of the classes' indices, or of their names in any letter case."""
    folded = {name.casefold(): index for name, index in classes.items()}

    def index_of(cell: Any) -> int:
        text = str(int(cell) if isinstance(cell, bool) else cell).strip()
        if text in classes or text.casefold() in folded:
            return classes.get(text, folded[text.casefold()])
        whole = text.removesuffix(".0")
        if whole.removeprefix("-").isdecimal() and (not classes or int(whole) <= max(classes.values())):
            return int(whole)
        known = f" Its classes are {listing((f'{i} ({name})' for name, i in classes.items()), 12)}."
        raise WeightsmithError(
            f"labels: '{text[:60]}' in {samples.path} is no class of the model.{known if classes else ''}"
        )

    return np.array([index_of(cell) for (cell,) in _columns(samples.path, [column], root, "labels")])


def read_sound(file: str, root: Path, rate: int) -> Array:
    """One channel of float32 at this sampling rate."""
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise missing_extra("reading sound", error.name or "soundfile", "audio") from None
    try:
        frames, own_rate = soundfile.read(root / file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", "")
        raise WeightsmithError(f"{file} can't be read as sound. {cause}") from error
    if not len(frames):
        raise WeightsmithError(f"{file} holds no sound")
    sound: Array = frames.mean(axis=1)
    return sound if own_rate == rate else np.asarray(soxr.resample(sound, own_rate, rate))


def _text(path: str, root: Path) -> str:
    try:
        return (root / path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise WeightsmithError(f"samples.text: {path} is not UTF-8. Save it with that encoding.") from None
    except OSError as error:
        raise WeightsmithError(f"samples.text: {path} can't be read as one file: {error.strerror}") from None


def _columns(path: str, names: Sequence[str], root: Path, key: str) -> list[tuple[Any, ...]]:
    text = _text(path, root)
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
    is_array = text.lstrip().startswith("[")
    records = json.loads(text) if is_array else []
    for number, line in enumerate(() if is_array else text.split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: {error.msg}") from None
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("each sample must be an object")
    return list(records)


def _csv_records(text: str, path: str) -> list[dict[str, Any]]:
    # Spreadsheets write semicolons where the comma is the decimal sign.
    delimiter = max(",\t;", key=text.partition("\n")[0].count)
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
        records += [record] if any(cell and cell.strip() for cell in record.values()) else []
    return records
