"""A model whose weights come from a whole pickled module is held to the rest of that module."""

import argparse

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.checks.models import staged
from weightsmith import set_attributes
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.models.pickled_model import attributes_digest


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class Net(nn.Module):
    export = False

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(1, 1, 3), nn.BatchNorm1d(1)
        self.tail = nn.Sequential(nn.LeakyReLU(0.2), nn.Dropout(), nn.Tanh())
        self.gru = nn.GRU(2, 2)
        self.mean, self.table, self.act = torch.zeros(8), np.ones(8, "f"), torch.sin
        self.options = argparse.Namespace(gain=1.0)
        self.register_buffer("scale", torch.arange(1.0, 9).sqrt(), persistent=False)
        self.cache, self.cached_size = None, 0

    def forward(self, x):
        if self.cached_size != x.shape[1]:
            self.cache, self.cached_size = torch.arange(x.shape[1]) / 7, x.shape[1]
        x = (x - self.mean + self.cache) * self.scale * torch.from_numpy(self.table) * self.options.gain
        y = self.act(self.tail(self.bn(self.conv(x[:, None] - 2))))
        return y.sigmoid() if self.export else y


class Other(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.gru = nn.Conv1d(1, 1, 3, stride=2), nn.BatchNorm1d(1), nn.GRU(2, 2)

    def forward(self, x):
        return self.bn(self.conv(x[:, None]))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = Net()

    def forward(self, x):
        return self.module(x)


def trained(changes=None):
    torch.manual_seed(0)
    return set_attributes(Net(), _new_=True, **(changes or {}))


def built(root, pickled, model=Net, options=None, **keys):
    torch.save(pickled, root / "net.pt")
    return staged(root, model, options, source={"path": "net.pt"}, **keys)


CHANGES = {
    "bn.eps": 0.1,
    "conv.stride": (2,),
    "conv.dilation": (2,),
    "export": True,
    "mean": torch.ones(8),
    "scale": torch.ones(8),
    "table": np.zeros(8, "f"),
    "options": argparse.Namespace(gain=2.0),
    "act": torch.cos,
    "tail.0": nn.GELU(),
    "tail.1": Doubled(),
    "tail.3": nn.Sigmoid(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_construction_fails(tmp_path, name):
    message = built(tmp_path, trained({name: CHANGES[name]})).failures()["pickle-differs"]
    assert f"makes: {name} " in message and "weightsmith.set_attributes" in message


def test_a_removed_layer_fails(tmp_path):
    model = trained()
    del model.tail[2]
    assert "tail.2 is a Tanh (absent in" in built(tmp_path, model).failures()["pickle-differs"]


def test_a_wrapper_is_looked_into(tmp_path):
    assert "module.bn.eps" in built(tmp_path, trained({"bn.eps": 0.1}), Wrapper).failures()["pickle-differs"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_remedy_gives_the_pickled_models_outputs(tmp_path):
    names = ["bn.eps", "conv.stride", "export", "mean", "scale"]
    model = trained({name: CHANGES[name] for name in names}).eval()
    step = {name: {"_checkpoint_": name.replace(".", "/")} for name in names}
    step["_target_"] = "weightsmith.set_attributes"
    accept = {"accept": ["stateful-model", "frozen-branch"]}
    options = {"format": "onnx", "exporter": "torchscript", "check": accept}
    artifact = built(tmp_path, model, options=options, prepare=[step])
    assert "pickle-differs" not in artifact.warnings()
    x = torch.randn(3, 8)
    found = onnxruntime.InferenceSession(artifact.path).run(None, {"x": x.numpy()})[0]
    torch.testing.assert_close(torch.tensor(found), model(x))


def called_and_halved(model):
    model(torch.ones(2, 8))
    model.cache = model.cache.half()
    model.half()


def from_another_torch(model):
    model.conv.transposed_once = True
    del model.gru.proj_size


@pytest.mark.parametrize("keys", [{}, {"inputs": {}}], ids=str)
@pytest.mark.parametrize(
    "change",
    [nn.Module.train, nn.Module.half, from_another_torch, lambda model: setattr(model, "names", ["cat"])],
)
def test_what_is_no_difference(tmp_path, change, keys):
    model = trained()
    change(model)
    assert not built(tmp_path, model, **keys).warnings()


@pytest.mark.parametrize(
    "change",
    [
        called_and_halved,
        nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda model: set_attributes(model, **{"bn.momentum": 0.5, "tail.1": nn.Identity()}),
        lambda model: setattr(model, "criterion", Doubled()),
    ],
)
def test_what_the_outputs_do_not_depend_on(tmp_path, change):
    model = trained()
    change(model)
    assert not built(tmp_path, model).warnings()


def test_another_class_and_a_change_in_prepare_are_meant(tmp_path):
    assert not built(tmp_path, trained(), Other).warnings()
    step = {"_target_": "weightsmith.set_attributes", "export": True}
    assert not built(tmp_path, trained(), prepare=[step]).warnings()


def test_without_inputs_it_is_a_warning(tmp_path):
    assert list(built(tmp_path, trained({"bn.eps": 0.1}), inputs={}).warnings()) == ["pickle-differs"]


def test_the_checks_run_again_when_only_an_attribute_changes(tmp_path):
    def digest(model):
        torch.save(model, tmp_path / "net.pt")
        return attributes_digest(open_checkpoint(tmp_path / "net.pt").tree)

    digests = {digest(trained({name: value})) for name, value in CHANGES.items()}
    assert len(digests - {digest(trained())}) == len(CHANGES)
    assert digest(Net()) == digest(trained())


def test_a_streamed_model(tmp_path, streamed):
    assert not built(tmp_path, trained()).warnings()
    assert "makes: mean " in built(tmp_path, trained({"mean": torch.ones(8)})).failures()["pickle-differs"]
