"""The format's keys, and its check fed with wrong artifacts."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests.formats.tkdnn.exporting import Export, Net, trained
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.tkdnn import layers
from weightsmith.storage.paths import files_under


def classifier():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=0.01), nn.ReLU(True), nn.Flatten())
    return model.append(nn.Linear(144, 5))


def edit_floats(path, change):
    np.asarray(change(np.fromfile(path, "<f4")), "<f4").tofile(path)


SPOILS = {
    "short": (lambda x: x[:-1], r"0\.bin has 492 bytes, and should have 496"),
    "long": (lambda x: np.append(x, 0), r"0\.bin has 500 bytes"),
    "shifted": (lambda x: np.roll(x, 1), r"0\.bin, read as tkDNN reads it, does not compute what '0 \+ 1'"),
    "gamma first": (lambda x: np.r_[x[:108], x[112:116], x[108:112], x[116:]], "does not compute"),
    "NaN": (lambda x: np.r_[np.nan, x[1:]], "does not compute"),
    "one weight": (lambda x: np.r_[x[0] + 0.01, x[1:]], "does not compute"),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize(("alone", "activations"), [(False, True), (True, False)])
def test_a_wrong_layer_file_fails(tmp_path, spoil, alone, activations):
    export = Export(tmp_path, classifier(), activations=activations)
    assert export.check(alone=True)["layers"]["recomputed"] == 2
    change, message = SPOILS[spoil]
    edit_floats(export.path / "layers/0.bin", change)
    with pytest.raises(CheckError, match=message):
        export.check(alone)


def test_a_wrong_weight_that_the_input_cannot_show_fails(tmp_path):
    export = Export(tmp_path, Net(lambda self, x: self.fc(x * 0), fc=nn.Linear(3, 2)), (1, 3))
    edit_floats(export.path / "layers/fc.bin", lambda x: np.r_[1, x[1:]])
    with pytest.raises(CheckError, match=r"the weight in layers/fc\.bin differs"):
        export.check()


def test_the_check_does_not_share_the_writers_arithmetic(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "FIXED_EPS", 0.01)
    with pytest.raises(CheckError, match="does not compute"):
        Export(tmp_path, classifier()).check()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit_floats(path / "debug/1.bin", lambda x: x.clip(0)), r"debug/1\.bin differs"),
        (lambda path: edit_floats(path / "debug/input.bin", lambda x: x[1:]), r"debug/input\.bin has"),
        (lambda path: (path / "layers/4.bin").unlink(), r"missing: layers/4\.bin"),
        (lambda path: (path / "layers/1.bin").touch(), r"no layer: layers/1\.bin"),
        (
            lambda path: (path / "index.json").write_text(
                (path / "index.json").read_text().replace('"offset": 108', '"offset": 109')
            ),
            r"index\.json does not describe",
        ),
    ],
)
def test_other_wrong_files_fail(tmp_path, spoil, message):
    export = Export(tmp_path, classifier())
    spoil(export.path)
    with pytest.raises(CheckError, match=message):
        export.check()


def test_a_wrong_constant_fails(tmp_path):
    export = Export(tmp_path, Net(lambda self, x: x * torch.tensor([2.0])))
    edit_floats(export.path / "constants/model.constant.bin", lambda x: x + 1)
    with pytest.raises(CheckError, match=r"model\.constant\.bin differs"):
        export.check()


def test_dumps_from_another_cpu_pass(tmp_path):
    export = Export(tmp_path, classifier())
    edit_floats(export.path / "debug/1.bin", lambda x: np.nextafter(x, np.inf))
    assert export.check(alone=True)["activations"] == {"compared": 7}


def test_details_say_which_files_are_activations_and_what_made_them(tmp_path):
    details = Export(tmp_path / "with", classifier()).details
    assert details["activations"] == "debug"
    assert details["computed_with"] == {"threads": 1, "cpu": torch.backends.cpu.get_cpu_capability()}
    export = Export(tmp_path / "without", classifier(), activations=False)
    assert export.details == {"layers": 2, "unused": [], "reads_values": [], "activations": None}
    assert files_under(export.path) == ["index.json", "layers/0.bin", "layers/4.bin"]


def test_the_model_is_left_as_it_was(tmp_path):
    export = Export(tmp_path, classifier(), prune={"sparsity": 0.5}, check={"tolerance": 1})
    export.check()
    model = export.materials.model()
    assert model.session.is_pristine()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.module.modules())
    torch.testing.assert_close(model.module.state_dict(), export.model.state_dict(), rtol=0, atol=0)


def test_what_a_model_caches_while_traced_is_undone(tmp_path):
    def forward(self, x):
        self.grid = torch.arange(8) if self.grid is None else self.grid
        return x + self.grid

    assert Export(tmp_path, Net(forward, grid=None)).materials.model().module.grid is None


def test_pruning_reaches_the_files_and_needs_a_check(tmp_path):
    export = Export(tmp_path, classifier(), prune={"sparsity": 0.5, "scope": "layer"})
    assert (export.floats("layers/0.bin")[:108] == 0).sum() == 54
    with pytest.raises(CheckError, match="no safe default tolerance"):
        export.check()
    with pytest.raises(CheckError, match="over the tolerance"):
        Export(tmp_path, classifier(), prune={"sparsity": 0.5}, check={"tolerance": 0.001}).check()


def test_dropping_is_for_tensors_that_the_network_does_not_need(tmp_path):
    model = Net(lambda self, x: self.conv(x), conv=nn.Conv2d(3, 4, 1), aux=nn.Linear(2, 2))
    assert Export(tmp_path, model, drop=["aux.*"]).check()["outputs"]["error"] < 1e-6
    with pytest.raises(WeightsmithError, match=r"the bias of the layer 'conv' holds NaN.*keep or drop"):
        Export(tmp_path, model, drop=["conv.bias"])


def test_it_can_be_made_from_a_halved_artifact(tmp_path):
    model = trained(classifier())
    torch.save(model.state_dict(), tmp_path / "last.pt")
    recipe = {
        "source": {"path": "last.pt"},
        "model": {"_target_": f"{__name__}.classifier"},
        "inputs": {"image": {"shape": [1, 3, 8, 8]}},
        "artifacts": {
            "tkdnn": {"format": "tkdnn", "from": "half"},
            "half": {"format": "torch", "dtype": "fp16"},
        },
    }
    staged = Staged(tmp_path, recipe, "tkdnn")
    assert 0 < staged.check()["outputs"]["error"] < 1e-2
    weight = np.fromfile(staged.path / "layers/0.bin", "<f4", 108)
    assert np.array_equal(weight, model[0].weight.detach().half().float().flatten())


def mean_logit(predict, size=8):
    return predict(torch.linspace(-1, 1, 5 * 3 * size * size).reshape(5, 3, size, size))[4].mean()


def test_a_metric_may_use_any_batch_size_but_no_other_size(tmp_path):
    metric = {"_target_": f"{__name__}.mean_logit", "max_drop": 1e-5}
    results = Export(tmp_path, classifier(), check={"metric": metric, "top1": 1}).check()
    assert results["metric"]["artifact"] == pytest.approx(results["metric"]["source"], abs=1e-6)
    with pytest.raises(WeightsmithError, match=r"fixed size \[1, 3, 8, 8\], and was given \[\d, 3, 4, 4\]"):
        Export(tmp_path / "other", nn.Conv2d(3, 4, 1), check={"metric": metric | {"size": 4}}).check()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dtype": "float16"}, "dtype can't be used here: tkDNN's files are always float32"),
        ({"keep_dtype": ["*"]}, "keep_dtype can't be used"),
        ({"on_overflow": "clamp"}, "on_overflow can't be used"),
        ({"inputs": {"image": {"dtype": "float16"}}}, "the input 'image' is float16"),
    ],
)
def test_keys_that_it_cannot_honour_are_refused(tmp_path, keys, message):
    with pytest.raises(WeightsmithError, match=message):
        Export(tmp_path, classifier(), **keys)


def test_the_index_is_versioned_strict_json(tmp_path):
    export = Export(tmp_path, Net(lambda self, x: x.clamp(-torch.inf, 1)))
    index = json.loads((export.path / "index.json").read_text(), parse_constant=pytest.fail)
    assert (index["format"], index["version"]) == ("weightsmith.tkdnn", 1)


def test_planning_imports_nothing_heavy():
    code = (
        "import sys, weightsmith.formats.tkdnn.format, weightsmith.formats.bins\n"
        "assert not {'numpy', 'torch'} & set(sys.modules)\n"
        "import weightsmith.formats.tkdnn.dumps, weightsmith.checkpoints.bins\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("first", ["batch", 1, 4])
def test_a_batch_is_traced_at_1(tmp_path, first):
    recipe = {
        "source": "model",
        "model": {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2},
        "inputs": {"x": {"shape": [first, 3]}},
        "dims": {"batch": 8} if first == "batch" else {},
        "artifacts": {"tkdnn": {"format": "tkdnn"}},
    }
    staged = Staged(tmp_path, recipe)
    assert staged.warnings() == {} and staged.check(alone=True)["outputs"]["error"] < 1e-6
    assert json.loads((staged.path / "index.json").read_text())["steps"][0]["input_dims"][0] == 1
    assert (staged.path / "debug/input.bin").stat().st_size == 3 * 4


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda self, x: self.dense(x - x.mean(0)), (4, 3)),
        (lambda self, x: self.dense(x.view(4, 3)), (4, 3)),
        (lambda self, x: self.dense(x).sum(0), (4, 3)),
        (lambda self, x: self.dense(x.view(-1, 3)), (1, 12)),
    ],
    ids=["mixes samples", "fixes the size", "pools samples", "makes a batch"],
)
def test_a_model_that_needs_a_batch_fails(tmp_path, forward, shape):
    with pytest.raises(CheckError, match="tkdnn-batch: a layer gets a batch of 4"):
        Export(tmp_path, Net(forward, dense=nn.Linear(3, 2)), shape).check()


def test_a_first_axis_of_channels_is_no_batch(tmp_path):
    export = Export(tmp_path, nn.Conv2d(3, 4, 3), (3, 8, 8))
    assert export.warnings() == {} and export.layers[0]["input_dims"] == [1, 3, 8, 8]
