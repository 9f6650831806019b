"""What goes into layers/, held to torch and to an engine of NumPy's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.formats.tkdnn.exporting import Export, Net, joined
from tests.formats.tkdnn.numpy_engine import run_network
from weightsmith.errors import CheckError, WeightsmithError


def replayed(root, model, *shape, **options):
    """An export that has passed its own check and gives torch's output in the independent engine."""
    export = Export(root, model, *shape, **options)
    export.check()
    index, values = run_network(export.path)
    expected = export.model(export.input).detach().numpy()
    np.testing.assert_allclose(values[index["outputs"][0]["value"]], expected, atol=2e-5)
    return export


def statistics(bn):
    return bn.bias, bn.weight, bn.running_mean, bn.running_var


def conv_bn(**options):
    return nn.Sequential(nn.Conv2d(3, 4, 3, **options), nn.BatchNorm2d(4))


def test_a_layer_alone_is_weight_then_bias_and_a_missing_bias_is_zeros(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 8, bias=False), nn.Flatten(), nn.Linear(4, 5), nn.Linear(5, 2, False)
    )
    export = replayed(tmp_path, model)
    assert torch.equal(export.floats("layers/0.bin"), joined(model[0].weight, torch.zeros(4)))
    assert torch.equal(export.floats("layers/2.bin"), joined(model[2].weight, model[2].bias))
    assert torch.equal(export.floats("layers/3.bin"), joined(model[3].weight, torch.zeros(2)))
    assert [layer["type"] for layer in export.layers] == ["Conv2d", "Dense", "Dense"]


def test_a_batchnorm_shares_its_convolutions_file(tmp_path):
    model = conv_bn(bias=False, stride=(2, 1), padding=(0, 1))
    export = replayed(tmp_path, model)
    assert export.files("layers") == ["0.bin"]
    assert torch.equal(export.floats("layers/0.bin"), joined(model[0].weight, *statistics(model[1])))
    assert export.layers == [
        {
            "kind": "layer", "type": "Conv2d", "file": "layers/0.bin", "modules": ["0", "1"],
            "input": "input", "output": "1",
            "input_dims": [1, 3, 8, 8], "output_dims": [1, 4, 3, 8], "output_shape": [1, 4, 3, 8],
            "kernel": [3, 3], "stride": [2, 1], "padding": [0, 1], "groups": 1,
            "batchnorm": True, "additional_bias": False,
            "parts": [
                {"name": "weight", "offset": 0, "shape": [4, 3, 3, 3]},
                {"name": "beta", "offset": 108, "shape": [4]},
                {"name": "gamma", "offset": 112, "shape": [4]},
                {"name": "mean", "offset": 116, "shape": [4]},
                {"name": "variance", "offset": 120, "shape": [4]},
            ],
        }
    ]  # fmt: skip


def test_a_bias_is_folded_into_the_mean(tmp_path):
    conv, bn = model = conv_bn()
    expected = lambda: joined(conv.weight, bn.bias, bn.weight, bn.running_mean - conv.bias, bn.running_var)  # noqa: E731
    assert torch.equal(replayed(tmp_path, model).floats("layers/0.bin"), expected())


def test_a_separate_bias_comes_before_the_four_where_the_engine_can_read_one(tmp_path):
    model = nn.Sequential(
        *conv_bn(),
        *(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)),
        *(nn.ConvTranspose2d(4, 2, 2), nn.BatchNorm2d(2)),
        nn.Conv2d(2, 2, 1),
    )
    export = replayed(tmp_path, model, conv_bias="separate")
    expected = joined(model[0].weight, model[0].bias, *statistics(model[1]))
    assert torch.equal(export.floats("layers/0.bin"), expected)
    assert [layer["additional_bias"] for layer in export.layers] == [True, False, False, False]


def test_a_transposed_convolution_keeps_torchs_layout(tmp_path):
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, (4, 3), 2, 1, groups=2))
    export = replayed(tmp_path, model, (1, 4, 5, 5))
    assert export.layers[0]["type"] == "DeConv2d"
    assert torch.equal(export.floats("layers/0.bin"), joined(model[0].weight, model[0].bias))


def test_another_eps_moves_into_the_variance(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=0.1))
    variance = replayed(tmp_path, model).floats("layers/0.bin")[-4:]
    assert torch.equal(variance, (model[1].running_var.double() + 0.1 - 1e-5).float())


def test_an_eps_that_float32_cannot_carry_fails_the_check(tmp_path):
    def forward(self, x):
        return F.batch_norm(self.conv(x), torch.zeros(4), torch.zeros(4), eps=1e-12)

    with pytest.raises(CheckError, match=r"conv\.bin, read as tkDNN reads it"):
        Export(tmp_path, Net(forward, conv=nn.Conv2d(3, 4, 1))).check()


def test_pairs_follow_the_data_and_not_the_declarations(tmp_path):
    def forward(self, x):
        left, right = self.a(x), self.b(x)
        return self.first(self.drop(right)) + self.second(left)

    layers = {"a": nn.Conv2d(3, 4, 1), "first": nn.BatchNorm2d(4), "b": nn.Conv2d(3, 4, 1)}
    export = replayed(
        tmp_path, Net(forward, **layers, second=nn.BatchNorm2d(4), drop=nn.Dropout(inplace=True))
    )
    assert [layer["modules"] for layer in export.layers] == [["b", "first"], ["a", "second"]]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.bn(self.conv(x).relu_()),
        lambda self, x: self.bn(y := self.conv(x)) + y,
    ],
    ids=["after an in-place ReLU", "beside a shortcut"],
)
def test_a_batchnorm_that_cannot_fuse_follows_an_identity_convolution(tmp_path, forward):
    model = Net(forward, conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4))
    export = replayed(tmp_path, model)
    assert [(layer["groups"], layer["batchnorm"]) for layer in export.layers] == [(1, False), (4, True)]
    assert torch.equal(export.floats("layers/bn.bin"), joined(torch.ones(4), *statistics(model.bn)))


def test_a_convolution_that_is_also_an_output_stays_alone(tmp_path):
    model = Net(
        lambda self, x: (y := self.conv(x), self.bn(y)), conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4)
    )
    export = Export(tmp_path, model)
    export.check()
    assert export.files("layers") == ["bn.bin", "conv.bin"]


def test_a_batchnorm_without_affine_gets_zeros_and_ones(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4, affine=False))
    expected = lambda: joined(torch.zeros(4), torch.ones(4), *statistics(model[1])[2:])  # noqa: E731
    assert torch.equal(replayed(tmp_path, model).floats("layers/0.bin")[12:], expected())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: [nn.BatchNorm2d(3)], (2, 3, 4, 5)),
        (lambda: [nn.Linear(3, 4), nn.BatchNorm1d(4)], (2, 3)),
        (lambda: [nn.Conv1d(3, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 2, 4, 2)], (2, 3, 9)),
        (lambda: [nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6)], (1, 4, 5, 5)),
        (
            lambda: [nn.Conv2d(3, 4, (3, 5), padding="same"), nn.Conv2d(4, 2, 2, padding="valid")],
            (1, 3, 6, 6),
        ),
        (lambda: [nn.Conv2d(3, 4, 1, dilation=2)], (1, 3, 4, 4)),
        (lambda: [nn.Conv2d(3, 4, 3)], (3, 5, 5)),
        (lambda: [nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.Flatten()], (2, 3, 5, 5)),
        (lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))], (1, 3, 5, 5)),
    ],
    ids=["first", "after dense", "1d", "groups", "same", "idle dilation", "unbatched", "nhwc", "weight norm"],
)
def test_variants_run_in_the_engine(tmp_path, make, shape):
    assert replayed(tmp_path, nn.Sequential(*make()), shape).layers[0]["file"] == "layers/0.bin"


def test_the_model_may_be_one_layer(tmp_path):
    assert replayed(tmp_path, nn.Conv2d(3, 4, 1)).files("layers") == ["model.bin"]


class StandardizedConv(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias)


class BatchNormRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu_()


def test_subclasses_are_exported_by_what_they_compute(tmp_path):
    model = nn.Sequential(StandardizedConv(3, 4, 3), BatchNormRelu(4))
    export = replayed(tmp_path, model)
    assert [step["type"] for step in export.index["steps"]] == ["Conv2d", "relu"]
    assert export.layers[0]["modules"] == ["0", "1"]
    assert export.floats("layers/0.bin")[:27].mean().abs() < 1e-7


def test_weights_used_through_functions_are_named_after_their_owner(tmp_path):
    def forward(self, x):
        return F.conv2d(F.conv2d(x, self.conv.weight), self.kernel)

    model = Net(forward, conv=nn.Conv2d(3, 4, 1, bias=False), kernel=nn.Parameter(torch.randn(2, 4, 1, 1)))
    assert replayed(tmp_path, model).files("layers") == ["conv.bin", "kernel.bin"]


def test_modules_with_tied_weights_each_get_a_file(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1))
    model[1].weight = model[0].weight
    assert replayed(tmp_path, model).files("layers") == ["0.bin", "1.bin"]


def test_a_module_called_twice_has_one_file(tmp_path):
    model = Net(
        lambda self, x: self.block(self.block(x)), block=nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3))
    )
    export = replayed(tmp_path, model)
    assert [layer["file"] for layer in export.layers] == ["layers/block-0.bin"] * 2
    assert export.details["layers"] == 1


def test_a_shared_convolution_has_a_file_for_each_batchnorm(tmp_path):
    def forward(self, x):
        for bn in self.norms:
            x = bn(self.conv(x))
        return x

    model = Net(forward, conv=nn.Conv2d(3, 3, 1), norms=nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2)))
    layers = replayed(tmp_path, model).layers
    assert [(layer["file"], layer["modules"][1]) for layer in layers] == [
        ("layers/conv.bin", "norms.0"),
        ("layers/conv.2.bin", "norms.1"),
    ]


def test_modules_that_never_run_are_named(tmp_path):
    model = Net(
        lambda self, x: self.conv(x), conv=nn.Conv2d(3, 4, 1), aux=nn.Linear(4, 2), norm=nn.LayerNorm(4)
    )
    export = replayed(tmp_path, model)
    assert export.files("layers") == ["conv.bin"]
    assert export.index["unused"] == export.details["unused"] == ["aux", "norm"]
    assert export.format.summary(export.details) == "1 layer, unused: aux, norm"


def test_a_parameter_that_nothing_reads_is_named(tmp_path):
    model = Net(lambda self, x: F.conv2d(x, self.conv.weight), conv=nn.Conv2d(3, 4, 1))
    assert replayed(tmp_path, model).index["unused"] == ["conv.bias"]


def test_buffers_that_operations_read_are_written_as_constants(tmp_path):
    model = Net(lambda self, x: self.conv(x - self.mean), conv=nn.Conv2d(3, 4, 1))
    model.register_buffer("mean", torch.rand(3, 1, 1), persistent=False)
    assert torch.equal(replayed(tmp_path, model).floats("constants/mean.bin"), model.mean.flatten())


def scaled():
    return Net(lambda self, x: x * self.gain.exp(), gain=nn.Parameter(torch.ones(1)))


def through_numpy():
    return Net(lambda self, x: self.conv(torch.from_numpy(x.numpy() * 2)), conv=nn.Conv2d(3, 4, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, dilation=2), r"odd \(Conv2d\): its dilation is \[2, 2\]"),
        (lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), "odd .*padding_mode is 'reflect'"),
        (lambda: nn.Conv2d(3, 4, 2, padding="same"), "odd .*even kernel"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, 2, output_padding=1), "odd .*output_padding"),
        (lambda: nn.Conv3d(2, 4, 1), r"odd \(Conv3d\): odd.weight, odd.bias in conv3d"),
        (lambda: nn.Linear(8, 4), "odd .*one vector for each sample"),
        (lambda: nn.BatchNorm2d(3, track_running_stats=False), "odd .*each batch's statistics"),
        (lambda: nn.GroupNorm(1, 3), r"odd \(GroupNorm\)"),
        (lambda: nn.PReLU(), r"odd \(PReLU\)"),
        (scaled, r"odd \(Net\): odd.gain in mul"),
        (through_numpy, r"odd.conv \(Conv2d\): the output 'output' has no path from the inputs"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_layer_that_tkdnn_cannot_express_is_named(tmp_path, make, message):
    with pytest.raises(WeightsmithError, match=message):
        Export(tmp_path, Net(lambda self, x: self.odd(x), odd=make()))


def test_all_such_layers_are_named_at_once(tmp_path):
    with pytest.raises(WeightsmithError, match=r"(?s)0 \(PReLU\).*2 \(LayerNorm\)"):
        Export(tmp_path, nn.Sequential(nn.PReLU(), nn.Conv2d(3, 3, 1), nn.LayerNorm(8)))


@pytest.mark.parametrize("names", [("Conv", "conv"), ("a/b", "a-b")])
def test_modules_whose_files_collide_are_refused(tmp_path, names):
    convs = nn.ModuleDict({name: nn.Conv2d(3, 3, 1) for name in names})
    model = Net(lambda self, x: sum(conv(x) for conv in self.convs.values()), convs=convs)
    with pytest.raises(WeightsmithError, match=f"'convs.{names[0]}' and 'convs.{names[1]}' would both"):
        Export(tmp_path, model)
