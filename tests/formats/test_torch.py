import zipfile
from argparse import Namespace
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from tests.staging import Staged
from weightsmith.checkpoints.writers.torch import write_torch
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.torch_interop import from_state_dict
from weightsmith.tensors.tensor import ArrayTensor, StreamTensor

ADAMW = {"_target_": "torch.optim.AdamW", "lr": 2e-4, "betas": [0.8, 0.99], "eps": 1e-9}
NET = {"model": {"_target_": f"{__name__}.Net"}, "inputs": {"x": {"shape": ["batch", 4]}}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.last = nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.aux = nn.Linear(4, 2)
        self.labels = ["unset"]

    def forward(self, x):
        return self.last(self.spectral(self.norm(self.first(x))))

    def get_extra_state(self):
        return {"labels": self.labels}

    def set_extra_state(self, state):
        self.labels = state["labels"]


class NewerAdamW(torch.optim.AdamW):
    """As a later torch would be: one more setting, which loading fills in."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, **settings)
        self.param_groups[0] |= {"novelty": False, "betas": list(settings["betas"])}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.param_groups[0].setdefault("novelty", False)


@pytest.fixture
def net(tmp_path):
    torch.manual_seed(0)
    net = Net()
    net.labels = ["cat", "dog"]
    net(torch.randn(8, 4))
    save(tmp_path, nn.ModuleDict({"module": net}).state_dict())
    return net.eval()


def save(root, state, **entries):
    rest = {
        "epoch": 7,
        "args": Namespace(lr=np.float32(0.5), out=PurePosixPath("runs/a")),
        "meta": {"sr": 1, "x": 2},
    }
    torch.save({"state_dict": state} | rest | entries, root / "last.ckpt")


def stage(root, shared=(), **options):
    artifacts = {"out": {"format": "torch", **options}}
    return Staged(root, {"source": {"path": "last.ckpt"}, **dict(shared), "artifacts": artifacts})


@pytest.mark.parametrize("mmap", [False, True])
def test_a_halved_state_dict_loads_into_the_model(tmp_path, net, mmap):
    staged = stage(tmp_path, NET, dtype="fp16")
    assert 0 < staged.check()["outputs"]["error"] < 1e-2
    assert staged.check(alone=True)["read_back"] == {"tensors": len(net.state_dict()) - 1}
    assert 0 < staged.details["cast"]["tensors"]["first.weight"]["error"] < 1e-3
    state = torch.load(staged.path, mmap=mmap)
    assert state._metadata == net.state_dict()._metadata
    assert state["first.weight"].data_ptr() == state["last.weight"].data_ptr()
    assert torch.equal(state["first.weight"], net.first.weight.half())
    assert state["norm.num_batches_tracked"].dtype == torch.int64
    fresh = Net()
    fresh.load_state_dict(state)
    assert fresh.labels == ["cat", "dog"]


def test_a_view_writes_only_its_own_elements_and_slices_are_not_ties(tmp_path):
    buffer = torch.arange(100_000.0)
    source = {
        "a": buffer[:4],
        "b": buffer[4:8],
        "t": buffer[:6].view(2, 3).T,
        "e": buffer[:0],
        "f": buffer[:0],
    }
    save(tmp_path, source)
    staged = stage(tmp_path)
    staged.check()
    state = torch.load(staged.path)
    assert all(torch.equal(state[name], tensor) for name, tensor in source.items())
    assert [tensor.untyped_storage().nbytes() for tensor in state.values()] == [16, 16, 24, 0, 0]
    assert sum("/data/" in name for name in zipfile.ZipFile(staged.path).namelist()) == 5


def test_any_entry_of_a_state_dict_survives(tmp_path):
    save(tmp_path, {"version": 2, "mask": torch.ones(2), "optimizer": torch.ones(1), "a/b": torch.ones(1)})
    staged = stage(tmp_path, {"source": {"path": "last.ckpt", "weights": "state_dict"}})
    staged.check()
    assert list(torch.load(staged.path)) == ["mask", "optimizer", "a/b", "version"]


def test_the_source_is_read_once_for_the_file_its_report_and_its_check(tmp_path, net, monkeypatch):
    staged, read = stage(tmp_path, dtype="float16"), []

    def counting(_, tensor):
        def pieces():
            for chunk in tensor.chunks():
                read.append(chunk.nbytes)
                yield chunk

        return StreamTensor(tensor.dtype, tensor.shape, pieces)

    weights = staged.materials.weights().map(counting)
    monkeypatch.setattr(type(staged.materials), "weights", lambda _: weights)
    staged.format.write(staged.materials, staged.path)
    staged.check()
    assert sum(read) == weights.nbytes


def test_dropping_a_tensor_that_matters_fails(tmp_path, net):
    stage(tmp_path, NET, drop=["aux.*"]).check()
    with pytest.raises(CheckError, match="Dropped tensors are set to NaN"):
        stage(tmp_path, NET, drop=["first.bias"]).check()


def changed(**tensors):
    return lambda state: state.update(tensors)


SPOILERS = {
    "values of aux.bias": changed(**{"aux.bias": torch.ones(2)}),
    r"'aux.bias' is float64 \[2\]": changed(**{"aux.bias": torch.ones(2).double()}),
    r"'aux.bias' is float32 \[1, 2\]": changed(**{"aux.bias": torch.ones(1, 2)}),
    "shouldn't: extra": changed(extra=torch.ones(1)),
    "lacks aux.bias": lambda state: state.pop("aux.bias"),
    "another order": lambda state: state.move_to_end("first.bias"),
    "tie between": lambda state: state.update({"last.weight": state["last.weight"].clone()}),
    "_metadata": lambda state: state._metadata.pop("norm"),
    "differ: _extra_state": changed(_extra_state={"labels": []}),
}


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("message", SPOILERS)
def test_the_check_catches_a_wrong_file(tmp_path, net, message, alone):
    staged = stage(tmp_path)
    state = torch.load(staged.path)
    SPOILERS[message](state)
    write_torch(staged.path, from_state_dict(state))
    with pytest.raises(CheckError, match=message):
        staged.check(alone)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_the_check_catches_a_damaged_file(tmp_path, net, damage):
    staged = stage(tmp_path)
    data = bytearray(staged.path.read_bytes())
    data[data.index(net.aux.weight.detach().numpy().tobytes())] ^= 1
    staged.path.write_bytes(data if damage == "flipped" else data[:-100])
    with pytest.raises(CheckError, match="read back"):
        staged.check()


def test_an_envelope_holds_what_it_names_as_plain_data_and_nothing_else(tmp_path, net):
    envelope = {
        "weights": "net/ema",
        "copy": ["epoch", "args", "meta/sr"],
        "set": {"optimizer": None, "meta/note": "1.10", "sizes": [1, 2.5]},
    }
    staged = stage(tmp_path, envelope=envelope)
    assert staged.check()["envelope"] == staged.check(alone=True)["envelope"]
    loaded = torch.load(staged.path)
    assert list(loaded.pop("net")["ema"]._metadata) == list(net.state_dict()._metadata)
    assert loaded == {
        "epoch": 7,
        "args": {"lr": 0.5, "out": "runs/a"},
        "meta": {"sr": 1, "note": "1.10"},
        "optimizer": None,
        "sizes": [1, 2.5],
    }


def test_copied_tensors_are_not_cast_and_decide_the_fingerprint(tmp_path):
    def fingerprint(mean, epoch):
        save(tmp_path, {"w": torch.ones(2)}, mean=[torch.tensor(mean), "rgb"], epoch=epoch)
        staged = stage(tmp_path, dtype="float16", envelope={"weights": "model", "copy": ["mean"]})
        staged.check()
        assert torch.load(staged.path)["mean"][0].dtype == torch.float32
        return staged.format.fingerprint(staged.materials)

    assert fingerprint(0.1, epoch=1) == fingerprint(0.1, epoch=2) != fingerprint(0.2, epoch=2)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"epoch": 8, "meta": {"sr": 1}}, "the envelope's 'epoch' is not"),
        ({"meta": {"sr": 1}}, "epoch"),
        ({"epoch": 7, "meta": {"sr": 1, "x": ArrayTensor(np.ones(1))}}, "shouldn't: meta/x"),
    ],
)
def test_the_check_catches_a_wrong_envelope(tmp_path, net, entries, message):
    staged = stage(tmp_path, envelope={"weights": "model", "copy": ["epoch", "meta/sr"]})
    write_torch(staged.path, {"model": staged.materials.weights()} | entries)
    with pytest.raises(CheckError, match=message):
        staged.check()


def test_a_fresh_optimizer_covers_dropped_parameters_and_resumes(tmp_path, net):
    staged = stage(tmp_path, NET, drop=["aux.*"], envelope={"weights": "model", "optimizer": ADAMW})
    assert staged.format.uses().model
    staged.check()
    state = torch.load(staged.path)["optimizer"]
    assert state == torch.optim.AdamW(net.parameters(), 2e-4, (0.8, 0.99), 1e-9).state_dict()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1)
    optimizer.load_state_dict(state)
    before = net.last.bias.clone()
    net(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    assert torch.allclose(before - net.last.bias, torch.tensor(2e-4), rtol=0.02)


def test_settings_that_a_later_torch_adds_leave_the_bytes_alone(tmp_path, net):
    def written(target):
        envelope = {"weights": "model", "optimizer": ADAMW | {"_target_": target}}
        return stage(tmp_path, NET, envelope=envelope).path.read_bytes()

    assert written("torch.optim.AdamW") == written(f"{__name__}.NewerAdamW")


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop"])
def test_other_optimizers_are_stored_as_torch_makes_them(tmp_path, net, name):
    staged = stage(
        tmp_path, NET, envelope={"weights": "model", "optimizer": {"_target_": f"torch.optim.{name}"}}
    )
    staged.check()
    state, expected = (
        torch.load(staged.path)["optimizer"],
        getattr(torch.optim, name)(net.parameters()).state_dict(),
    )
    assert state["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(state["state"], expected["state"])


def test_from_reads_the_weights_out_of_the_parents_envelope(tmp_path, net):
    artifacts = {
        "release": {"format": "torch", "drop": ["aux.*"], "envelope": {"weights": "a/b"}},
        "half": {"format": "torch", "from": "release", "dtype": "float16"},
    }
    staged = Staged(tmp_path, {"source": {"path": "last.ckpt"}, "artifacts": artifacts}, "half")
    staged.check()
    assert set(net.state_dict()) - set(torch.load(staged.path)) == {"aux.weight", "aux.bias"}


@pytest.mark.parametrize(
    ("shared", "options", "message"),
    [
        ({}, {"keep_dtype": ["aux.*"]}, "keep_dtype can't be used here"),
        ({}, {"on_overflow": "clamp"}, "on_overflow can't be used here"),
        ({}, {"envelope": {"copy": ["epoch"]}}, "envelope.weights: this key is required"),
        ({}, {"envelope": {"weights": "m", "copy": ["epohc"]}}, "envelope.copy: .*epohc"),
        ({}, {"envelope": {"weights": "m/w", "set": {"m": 1}}}, "weights and set would both write 'm'"),
        ({}, {"envelope": {"weights": "m/"}}, "a level has no name"),
        ({}, {"envelope": {"weights": "m", "optimizer": ADAMW}}, "needs the recipe to have `model"),
        (NET, {"envelope": {"weights": "m", "copy": "optimizer", "optimizer": ADAMW}}, "both write"),
        (NET, {"envelope": {"weights": "m", "optimizer": {"_target_": "builtins.len"}}}, "not a torch.optim"),
        (NET | {"source": "model"}, {"envelope": {"weights": "m", "copy": ["epoch"]}}, "needs a checkpoint"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tmp_path, net, shared, options, message):
    with pytest.raises(WeightsmithError, match=message):
        stage(tmp_path, shared, **options)


def test_a_copied_config_is_resolved_and_set_replaces_what_cannot_be(tmp_path):
    config = OmegaConf.create({"n": 4, "model": {"n": "${n}", "out": "${hydra:x}"}, "todo": "???"})
    torch.save({"model": {"w": torch.ones(2)}, "cfg": config}, tmp_path / "run.pt")

    def copied(**keys):
        artifact = {"format": "torch", "envelope": {"weights": "model", **keys}}
        built = Staged(tmp_path, {"source": {"path": "run.pt"}, "artifacts": {"made": artifact}})
        built.check()
        return torch.load(built.path)["cfg"]

    with pytest.raises(WeightsmithError, match=r"'model\.out' is \$\{hydra:x\}.* envelope\.set"):
        copied(copy=["cfg"])
    assert copied(copy=["cfg/model/n"]) == {"model": {"n": 4}}
    found = copied(copy=["cfg"], set={"cfg/model/out": "x"})
    assert found == {"n": 4, "model": {"n": 4, "out": "x"}, "todo": "???"}
