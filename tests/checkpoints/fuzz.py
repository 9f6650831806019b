"""Mutates a checkpoint of each container, and reads the result as a build and `inspect` would.

    python -m tests.checkpoints.fuzz --cases 100000 --seed 1

A case fails if anything but a WeightsmithError comes out, or if damage that a CRC covers changes a tensor.
"""

import argparse
import collections
import contextlib
import io
import json
import pickle
import pickletools
import random
import re
import shutil
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from safetensors.torch import save_file

from tests.checkpoints.oracle import adam_state, network, rezipped, saved
from weightsmith.checkpoints.find import candidates, find_weights
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.checkpoints.plain import to_plain
from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError
from weightsmith.inspection.inspect import inspect_checkpoint, render_inspection
from weightsmith.tensors.digests import data_digest, tensor_digest

# A mutated shape may rightly stand for more than is worth reading.
MOST_ELEMENTS = 1_000_000
EDGES = [0, 1, 2, 127, 255, 65535, 2**31 - 1, 2**32, 2**62, 2**63, 2**70, -1]
VALUES = [pickle.dumps(each, 2)[2:-1] for each in [*EDGES, None, True, 0.5, "", b"x", (), [], {}, (0,), [[]]]]
# Files whose every byte that matters is under a CRC.
CHECKSUMMED = ("training.pt", "deflated.pt", "views.pt", "arrays.npz", "compressed.npz")


def write_samples(folder):
    """Each sample's path, with the file in it that gets mutated."""
    model = network()
    state, base = model.state_dict(), torch.arange(24.0).reshape(4, 6)
    options = argparse.Namespace(
        path=Path("a"), best=np.float64(1), names=np.array(["a"]), tags={1}, tree=OmegaConf.create({"a": [1]})
    )
    views = {
        "t": base.t(),
        "part": base[1:, ::2],
        "fp8": base.to(torch.float8_e5m2),
        "coo": base.to_sparse(),
        "bsr": base.to_sparse_bsr((2, 2)),
        "conj": base.to(torch.complex64).conj(),
        "array": np.ones(2),
        "a._extra_state": {"x": base},
    }
    arrays = {"a": base.numpy(), "f": base.t().numpy(), "s": np.array(["a"])}
    training = saved(
        folder / "training.pt", {"model": state, "optimizer": adam_state(model[2]), "args": options}
    )
    rezipped(training, folder / "deflated.pt", compression=zipfile.ZIP_DEFLATED)
    saved(folder / "views.pt", views)
    saved(folder / "module.pt", {"ema": model[1:]}, pickle_protocol=4)
    saved(folder / "legacy.pt", {"net": views, "args": options}, legacy=True)
    if hasattr(torch.jit, "script"):
        torch.jit.script(model).save(folder / "script.pt")
    save_file(state, folder / "plain.safetensors", {"format": "pt"})
    np.savez(folder / "arrays.npz", **arrays)
    np.savez_compressed(folder / "compressed.npz", **arrays)
    np.save(folder / "array.npy", arrays["f"])
    for protocol in (0, 5):
        (folder / f"bare{protocol}.pkl").write_bytes(
            pickle.dumps({"model": arrays, "args": options}, protocol)
        )
    shutil.copy(folder / "plain.safetensors", folder / "shard")
    (folder / "index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, "shard")}))
    pruned = saved(folder / "pruned", {"a.weight": torch.eye(9), "a.bias": base[0]})
    for encoding in ("bitmask", "csr", "coo"):
        convert(str(pruned), folder / f"{encoding}.sparse.safetensors", [f"encoding={encoding}"], False)
    samples = [(path, path) for path in sorted(folder.glob("[!.]*.*"))]
    convert(str(pruned), folder / "bins", ["format=bins"], False)
    samples.append((folder / "bins", folder / "bins" / "index.json"))
    dcp.save({"model": {"a": base}, "step": [1]}, checkpoint_id=folder / "ranks", no_dist=True)
    description = folder / "ranks" / ".metadata"
    # It has a random id and this folder's path, and the same seed should give the same cases.
    metadata = pickle.loads(description.read_bytes())
    metadata.storage_meta = None
    description.write_bytes(pickle.dumps(metadata))
    return samples + [(folder / "ranks", file) for file in sorted((folder / "ranks").iterdir())]


def mutate_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, length = chance.randrange(len(data) + 1), chance.choice([1, 1, 2, 4, 8])
        match chance.randrange(6):
            case 0:
                del data[at : at + chance.choice([length, len(data)])]
            case 1:
                data[at:at] = chance.randbytes(length)
            case 2:
                data[at : at + length] = (chance.choice(EDGES) % 256**length).to_bytes(length, "little")
            case 3:
                data[at : at + length] = data[chance.randrange(len(data) + 1) :][:length]
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return bytes(data)


def mutate_pickles(data, chance):
    """Whole instructions change, so that most mutants get past the decoding."""
    stream, starts = io.BytesIO(data), []
    with contextlib.suppress(ValueError):
        while True:
            starts += [position for _, _, position in pickletools.genops(stream)]
    steps = [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(chance.choice([1, 1, 2, 3])):
        at = chance.randrange(len(steps))
        alike = [step for step in steps if step[0] == steps[at][0]]
        # The last two replace the value on top of the stack.
        value, other = chance.choice(VALUES), chance.choice(steps)
        steps[at] = chance.choice(
            [chance.choice(alike), value, other, steps[at] + b"0" + value, steps[at] + b"0" + other]
        )
    return b"".join(steps)


def mutate_json(text, chance):
    token = chance.choice(list(re.finditer(rb'\d+|"[^"]*"|\[[^\]]*\]', text)))
    value = json.dumps(chance.choice([*EDGES, None, "", "F16", "\ud800", [], {}, [0, 2**62, 2**62], 1.5]))
    return text[: token.start()] + value.encode() + text[token.end() :]


def mutate(file, data, chance):
    """Write a mutant of `data`. True if its CRCs were left as they were."""
    if chance.random() < 0.35 or file.suffix in (".npy", ".distcp"):
        file.write_bytes(mutate_bytes(data, chance))
        return True
    if data.startswith(b"PK"):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        pickles = [name for name in names if name.endswith("data.pkl") and chance.random() < 0.8]
        chosen, how = chance.choice(pickles or names), mutate_pickles if pickles else mutate_bytes
        rezipped(
            io.BytesIO(data), file, lambda name, member: how(member, chance) if name == chosen else member
        )
    elif file.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutate_json(data[8:end], chance)
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    else:
        file.write_bytes((mutate_json if file.suffix == ".json" else mutate_pickles)(data, chance))
    return False


def exercise(path):
    """The digests of the weights."""
    checkpoint_files(path)
    checkpoint = open_checkpoint(path)
    with contextlib.suppress(WeightsmithError):
        repr(to_plain(checkpoint.tree)).encode()
    digests = set()
    for candidate in candidates(checkpoint):
        weights = find_weights(checkpoint, candidate.place)[1]
        if sum(tensor.size for tensor in weights.values()) > MOST_ELEMENTS:
            return set()
        for name, tensor in weights.items():
            name.encode()
            assert sum(chunk.size for chunk in tensor.chunks()) == tensor.size
            digests.add(tensor_digest(tensor))
            tensor.array()
        data_digest(weights.metadata)
    report = inspect_checkpoint(checkpoint, stats=True, place=None)
    json.dumps(report, allow_nan=False)
    assert all(line.isprintable() for line in render_inspection(report).split("\n"))
    return digests


def fuzz(folder, seed, cases):
    """Counts of the mutants that were read and refused, and the failures by their tracebacks."""
    with warnings.catch_warnings(action="ignore"):
        samples = [(path, file, file.read_bytes(), exercise(path)) for path, file in write_samples(folder)]
    outcomes, failures = collections.Counter(), {}
    for case in range(cases):
        chance = random.Random(f"{seed} {case}")
        path, file, data, digests = chance.choice(samples)
        with warnings.catch_warnings(action="ignore"):
            covered = mutate(file, data, chance) and file.name in CHECKSUMMED
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                read = exercise(path)
            assert not covered or read == digests, "damage went unnoticed"
            outcomes["read"] += 1
        except WeightsmithError:
            outcomes["refused"] += 1
        except Exception as error:
            where = tuple(
                (frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)
            )
            failures.setdefault(where[-2:], f"case {case}, {file.name}:\n{traceback.format_exc(-3)}")
        file.write_bytes(data)
    return outcomes, list(failures.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, failures = fuzz(Path(folder), arguments.seed, arguments.cases)
    print(*failures, f"{dict(outcomes)}, {len(failures)} distinct failures", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
