"""An archive that is cut short is an error wherever it is cut, and never gives an archive inside it."""

import gzip
import io
import random
import re
import tarfile
import zipfile

import numpy as np
import pytest
import torch

from tests.checkpoints.test_containers import KINDS, pack, saved
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.inspection.diff import diff
from weightsmith.inspection.inspect import inspect

pytestmark = pytest.mark.filterwarnings("ignore")
INNER = saved({"inner.weight": torch.ones(3)})
# A tensor whose bytes are a checkpoint.
NESTED = {"weight": torch.ones(4), "blob": torch.frombuffer(bytearray(INNER), dtype=torch.uint8)}


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def program(stream):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),)), stream)


def with_comment(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("a.pt", INNER)
        archive.comment = b"trained on Monday"


MAKERS = {
    "torch": lambda: saved(NESTED),
    "legacy": lambda: saved(NESTED, _use_new_zipfile_serialization=False),
    "pt2": lambda: written(program),
    "torchscript": lambda: written(
        lambda stream: torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), stream, {"a.pt": INNER})
    ),
    "npz": lambda: written(lambda stream: np.savez(stream, **NESTED)),
    "comment": lambda: written(with_comment),
    "gzip members": lambda: gzip.compress(saved(NESTED)[:-300]) + gzip.compress(saved(NESTED)[-300:]),
}


def cut_points(data, end):
    """Around each record of a zip or gzip, at each block of a tar, at both ends, and at random."""
    marks = [match.start() for match in re.finditer(rb"PK\x05\x06|\x1f\x8b\x08", data)]
    points = {
        *range(0, end, 512),
        *range(12),
        *range(end - 40, end),
        *random.Random(0).sample(range(end), 60),
    }
    points.update(mark + step for mark in marks for step in range(-2, 26))
    return sorted(point for point in points if 0 <= point < end)


@pytest.mark.parametrize("kind", [*MAKERS, *KINDS])
def test_every_cut_is_an_error(tmp_path, kind):
    path = tmp_path / "archive"
    if kind in MAKERS:
        path.write_bytes(MAKERS[kind]())
    else:
        pack(path, kind, {"a.pt": saved(NESTED), "optimizer.pt": INNER, "notes.txt": b"a net"})
    assert inspect(path)
    data = path.read_bytes()
    end = len(data)
    if kind == "tar":
        # After the block that marks its end, a tar has only padding of any length.
        with tarfile.open(path) as archive:
            archive.getmembers()
            end = archive.offset + tarfile.BLOCKSIZE
    for point in cut_points(data, end):
        path.write_bytes(data[:point])
        with pytest.raises(WeightsmithError):
            open_checkpoint(path)
    # The commands ask the formats' viewers first.
    for point in [match.end() + 18 for match in re.finditer(rb"PK\x05\x06", data[: end - 30])] + [end - 1]:
        path.write_bytes(data[:point])
        for command in (lambda: inspect(path), lambda: diff(path, path)):
            with pytest.raises(WeightsmithError, match="damaged"):
                command()
