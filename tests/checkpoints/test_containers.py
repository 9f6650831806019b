"""Checkpoints inside archives, and the rarer containers."""

import gzip
import io
import json
import lzma
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import weightsmith
from tests.checkpoint_files import state_dict
from weightsmith.checkpoints import limits
from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")
STATE = state_dict()
KINDS = ["tar", "tar:gz", "tar:bz2", "tar:xz", "zip", "zip:deflated"]


def saved(data, **options):
    stream = io.BytesIO()
    torch.save(data, stream, **options)
    return stream.getvalue()


def pack(path, kind, files):
    container, _, compression = kind.partition(":")
    if container == "zip":
        with zipfile.ZipFile(
            path, "w", zipfile.ZIP_DEFLATED if compression else zipfile.ZIP_STORED
        ) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def assert_reads(path, wanted=STATE, member=None):
    convert(str(path), path.with_name("out.pt"), [f"source.member={member}"] if member else [])
    torch.testing.assert_close(dict(torch.load(path.with_name("out.pt"))), dict(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_only_member_with_weights_is_found(tmp_path, kind):
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(2))])
    optimizer.param_groups[0]["params"][0].grad = torch.ones(2)
    optimizer.step()
    files = {
        "data": b'{"policy_class": 1}',
        "./model_config.yaml": b"a: 1",
        "policy.optimizer.pth": saved(optimizer.state_dict()),
        "pytorch_variables.pth": saved({"log_ent_coef": torch.ones(1)}),
        "./policy.pth": saved(STATE),
        "code.zip": pack(tmp_path / "code.zip", "zip", {"a.py": b""}).read_bytes(),
        "empty": b"",
    }
    assert_reads(pack(tmp_path / "model.nemo", kind, files))


@pytest.mark.parametrize("kind", ["tar", "zip:deflated"])
def test_member_chooses_a_file_or_a_folder(tmp_path, kind):
    dcp.save(STATE, checkpoint_id=tmp_path / "dcp", no_dist=True)
    index = {"weight_map": {name: f"{name}.safetensors" for name in STATE}}
    files = {
        "old.pth": saved(state_dict(1), _use_new_zipfile_serialization=False),
        "hub/model.safetensors.index.json": json.dumps(index).encode(),
        **{f"hub/{name}.safetensors": save({name: tensor}) for name, tensor in STATE.items()},
        **{f"ranks/{file.name}": file.read_bytes() for file in (tmp_path / "dcp").iterdir()},
    }
    path = pack(tmp_path / "all", kind, files)
    assert_reads(path, state_dict(1), "old.pth")
    assert_reads(path, member="./hub/")
    assert_reads(path, member="ranks")
    with pytest.raises(
        WeightsmithError, match=r"'hub/model.*json', 'old.pth', 'ranks'. Choose one with source"
    ):
        assert_reads(path)
    with pytest.raises(WeightsmithError, match=r"Did you mean 'old\.pth'"):
        assert_reads(path, member="old.pt")
    with pytest.raises(WeightsmithError, match="a checkpoint itself"):
        assert_reads(tmp_path / "dcp", member="old.pth")


def test_a_compressed_checkpoint_is_read(tmp_path):
    (tmp_path / "model.pt.gz").write_bytes(gzip.compress(saved(STATE)))
    assert_reads(tmp_path / "model.pt.gz")


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("name", ["../escaped.pt", "/escaped.pt", "a/../../escaped.pt", "C:\\escaped.pt"])
def test_no_member_leaves_its_folder(tmp_path, kind, name):
    with pytest.raises(WeightsmithError, match="is not inside its folder"):
        weightsmith.load(pack(tmp_path / "archive", kind, {name: saved(STATE)}))


def test_a_link_in_a_tar_is_not_followed(tmp_path):
    torch.save(STATE, tmp_path / "private.pt")
    (tmp_path / "link.pt").symlink_to(tmp_path / "private.pt")
    with tarfile.open(tmp_path / "archive.tar", "w") as archive:
        archive.add(tmp_path / "link.pt", "link.pt")
    with pytest.raises(WeightsmithError, match="an archive without a checkpoint"):
        weightsmith.load(tmp_path / "archive.tar")


@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_noticed(tmp_path, kind):
    big = {"w": torch.randn(4000)}
    whole = pack(tmp_path / "archive", kind, {"a.pt": saved(big), "b.pt": saved({})}).read_bytes()
    for spoiled in (whole[:9000], whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]):
        (tmp_path / "archive").write_bytes(spoiled)
        with pytest.raises(WeightsmithError, match="is damaged"):
            weightsmith.load(tmp_path / "archive")


def test_the_limits_hold_inside_archives(tmp_path, monkeypatch):
    (tmp_path / "bomb.xz").write_bytes(lzma.compress(bytes(20_000_000), preset=0))
    with pytest.raises(WeightsmithError, match="unpacked bytes for each packed one"):
        weightsmith.load(tmp_path / "bomb.xz")
    with pytest.raises(WeightsmithError, match="bytes for a tar header"):
        weightsmith.load(pack(tmp_path / "long", "tar", {"a" * 70_000: b""}))
    inner = pack(tmp_path / "inner", "zip", {"a.pt": saved(STATE)}).read_bytes()
    with pytest.raises(WeightsmithError, match="an archive inside an archive"):
        weightsmith.load(pack(tmp_path / "outer", "tar", {"inner.zip": inner}))
    monkeypatch.setattr(limits, "TENSORS", 3)
    monkeypatch.setattr(limits, "MEMBERS", 3)
    for kind in ("tar:gz", "zip"):
        with pytest.raises(WeightsmithError, match="the limit of 3 tensors"):
            weightsmith.load(pack(tmp_path / "many", kind, {"a.pt": saved(STATE), "b.pt": saved({})}))
        with pytest.raises(WeightsmithError, match="the limit of 3 files"):
            weightsmith.load(pack(tmp_path / "many", kind, dict.fromkeys("abcd", b"")))


def test_a_dict_that_numpy_saved_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    arrays = {name: tensor.numpy() for name, tensor in STATE.items()}
    np.save(tmp_path / "net.npy", arrays | {"trap": Trap()})
    np.savez(tmp_path / "net.npz", params=arrays, epoch=3)
    assert_reads(tmp_path / "net.npy")
    assert_reads(tmp_path / "net.npz")
    assert not (tmp_path / "ran").exists()


def test_an_exported_program_gives_its_state_dict(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)).eval()
    model[2].weight = model[0].weight
    model.register_buffer("turned", torch.randn(2, 4).bfloat16().T)
    torch.export.save(torch.export.export(model, (torch.ones(2, 3),)), tmp_path / "model.pt2")
    assert_reads(tmp_path / "model.pt2", model.state_dict())
    found = weightsmith.load(tmp_path / "model.pt2")
    assert found["0.weight"].data_ptr() == found["2.weight"].data_ptr()
    assert_reads(
        pack(tmp_path / "old.pt2", "zip", {"version": b"8", "serialized_state_dict.pt": saved(STATE)})
    )


def test_ranks_with_their_own_metadata_are_assembled(tmp_path):
    whole, folder = torch.arange(12.0).reshape(4, 3), tmp_path / "ranks"
    folder.mkdir()
    for rank in range(2):
        own = tmp_path / str(rank)
        part = {"w": whole[2 * rank : 2 * rank + 2].clone(), "b": torch.full((2,), 1.0 + rank)}
        dcp.save(part, checkpoint_id=own, no_dist=True, use_collectives=False)
        assert_reads(own, part)
        # What that rank would have written of a tensor that is sharded by rows.
        metadata, corner = pickle.loads((own / "__0.metadata").read_bytes()), torch.Size([2 * rank, 0])
        metadata.state_dict_metadata["w"].size = whole.shape
        metadata.state_dict_metadata["w"].chunks[0].offsets = corner
        for index, where in metadata.storage_data.items():
            where.relative_path = f"__{rank}_0.distcp"
            object.__setattr__(index, "offset", corner if index.fqn == "w" else index.offset)
        (folder / f"__{rank}.metadata").write_bytes(pickle.dumps(metadata))
        shutil.copy(own / "__0_0.distcp", folder / f"__{rank}_0.distcp")
    assert_reads(folder, {"w": whole, "b": torch.ones(2)})
    (folder / "__1.metadata").unlink()
    with pytest.raises(WeightsmithError, match=r"no __1\.metadata"):
        assert_reads(folder)


def test_a_trainers_folder_names_its_checkpoints(tmp_path):
    for step in (500, 1000):
        folder = tmp_path / f"run/checkpoint-{step}"
        folder.mkdir(parents=True)
        (folder / "adapter_model.safetensors").write_bytes(save(STATE))
        for name in ("optimizer.pt", "rng_state.pth", "training_args.bin", "../training_args.bin"):
            torch.save({}, folder / name)
        (folder / "trainer_state.json").write_text('{"best_model_checkpoint": "out/checkpoint-500"}')
    with pytest.raises(
        WeightsmithError, match=r"checkpoint-1000, checkpoint-500\. .* checkpoint-500 the best"
    ):
        weightsmith.load(tmp_path / "run")
    assert_reads(tmp_path / "run/checkpoint-500")
