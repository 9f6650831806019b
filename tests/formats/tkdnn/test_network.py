"""What goes into debug/, and the data flow in the index."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from examples.resnet import ResNet
from tests.formats.tkdnn.exporting import Export, Net, joined
from weightsmith.errors import CheckError


def checked(*arguments, **options):
    export = Export(*arguments, **options)
    export.check()
    return export


def test_dumps_are_taken_before_in_place_operations_spoil_them(tmp_path):
    export = checked(tmp_path, ResNet(18, 10, width=4), (1, 3, 32, 32))
    kept, copied = {}, {}

    def note(name, output):
        if name not in kept:
            kept[name], copied[name] = output, output.clone()

    for name, module in export.model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: note(name or "output", output))
    with torch.no_grad():
        export.model(export.input)
    assert sum(not torch.equal(kept[name], copied[name]) for name in kept) == 17
    for name, output in copied.items():
        assert torch.equal(export.floats(f"debug/{name.replace('.', '-')}.bin"), output.flatten()), name
    assert torch.equal(export.floats("debug/input.bin"), export.input.flatten())


def test_the_input_is_dumped_before_the_model_changes_it(tmp_path):
    export = checked(tmp_path, nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 3, 1)))
    assert export.floats("debug/input.bin").min() < 0


def test_each_call_of_a_module_has_its_dump_in_execution_order(tmp_path):
    def forward(self, x):
        for conv in self.convs:
            x = self.act(conv(x))
        return x

    model = Net(forward, act=nn.Tanh(), convs=nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(2)))
    export = checked(tmp_path, model)
    names = ["input", "convs-0", "act", "convs-1", "act.call2", "output"]
    assert [dump["file"] for dump in export.index["debug"]] == [f"debug/{name}.bin" for name in names]
    assert torch.equal(export.floats("debug/act.call2.bin"), joined(model(export.input)))


def test_a_value_that_is_returned_late_is_listed_where_it_was_made(tmp_path):
    block = Net(lambda self, x: (self.conv(skip := x.relu()), skip), conv=nn.Conv2d(3, 3, 1))
    export = checked(tmp_path, Net(lambda self, x: sum(self.block(x)), block=block))
    names = ["input", "block.1", "block-conv", "block.0", "output"]
    assert [dump["file"] for dump in export.index["debug"]] == [f"debug/{name}.bin" for name in names]


def test_tuples_and_dicts_give_a_dump_for_each_tensor(tmp_path):
    pair = Net(lambda self, x: (x + 1, None, {"a/b": x * 2}))
    model = Net(lambda self, x: {"boxes": (y := self.pair(x))[0], "labels": y[2]["a/b"].argmax(1)}, pair=pair)
    export = checked(tmp_path, model)
    stems = ["input", "output.boxes", "output.labels", "pair.0", "pair.2-a-b"]
    assert export.files("debug") == [f"{stem}.bin" for stem in stems]
    assert torch.equal(export.floats("debug/pair.2-a-b.bin"), joined(export.input * 2))
    assert torch.equal(export.floats("debug/output.labels.bin"), joined(export.input.argmax(1).float()))


def test_modules_named_input_and_output_leave_those_dumps_alone(tmp_path):
    layers = {"input": nn.Conv2d(3, 4, 1), "Output": nn.Conv2d(4, 2, 1)}
    model = Net(lambda self, x: -self.Output(self.input(x)), **layers)
    export = checked(tmp_path, model)
    assert export.files("layers") == ["Output.bin", "input.bin"]
    assert torch.equal(export.floats("debug/input.bin"), joined(export.input))
    assert torch.equal(export.floats("debug/input.module.bin"), joined(model.input(export.input)))
    assert torch.equal(export.floats("debug/Output.module.bin"), -export.floats("debug/output.bin"))


def test_further_inputs_are_dumped_under_their_names(tmp_path):
    inputs = {"image": {"shape": [1, 3]}, "mask": {"shape": [1, 3], "dtype": "int64"}}
    model = Net(lambda self, x, mask: self.fc(x * mask), fc=nn.Linear(3, 2))
    export = checked(tmp_path, model, recipe={"inputs": inputs})
    assert export.files("debug") == ["fc.bin", "input.bin", "input.mask.bin", "model.mul.bin", "output.bin"]
    assert torch.equal(
        export.floats("debug/model.mul.bin"), joined(export.input) * export.floats("debug/input.mask.bin")
    )


def test_functional_steps_are_listed_with_their_arguments(tmp_path):
    model = Net(lambda self, x: torch.cat([F.leaky_relu(x, 0.1), x], 1))
    leaky, cat = checked(tmp_path, model).index["steps"]
    assert (leaky["type"], leaky["arguments"]["negative_slope"]) == ("leaky_relu", 0.1)
    assert (cat["type"], cat["inputs"]) == ("cat", ["model.leaky_relu", "input"])
    assert (cat["arguments"]["dim"], cat["output_shapes"]) == (1, [[1, 6, 8, 8]])


def decode_in_place(y):
    y[..., :2] = y[..., :2] * 2 + torch.arange(2)
    y[:, 0].sigmoid_()
    return y


def fill_a_buffer(y):
    out = torch.zeros(2, 8, 8, 8)
    out[:, :4] = y
    return out


def change_the_base_of_a_view(y):
    part = y[:, 1:]
    y.data.mul_(3)
    return part


@pytest.mark.parametrize(
    "function",
    [
        decode_in_place,
        fill_a_buffer,
        change_the_base_of_a_view,
        lambda y: y.unsqueeze_(0).transpose_(1, 2),
        lambda y: F.interpolate(F.pad(y, (1, 0, 1, 0), "reflect"), scale_factor=2.0, mode="bilinear"),
        lambda y: F.avg_pool2d(F.max_pool2d(F.mish(y), 2), 2).softmax(1),
        lambda y: torch.stack([part.max(1).values for part in y.chunk(2, 1)]),
        lambda y: y.masked_fill(y < 0, -torch.inf).double().float(),
        lambda y: y.permute(0, 2, 3, 1).contiguous().view(2, -1)[:, torch.tensor([3, 1])],
        lambda y: 1 - F.hardswish(y).clamp(min=0) / y.new_full((1,), 3.0),
        lambda y: F.instance_norm(y) + torch.randn_like(y),
        lambda y: torch.fft.irfft2(torch.fft.rfft2(y) * 2),
        lambda y: y if y.isfinite().all() else None,
        lambda y: torch.add(y, y, out=torch.empty(2, 4, 8, 8)),
        lambda y: y[:, :0].sum() + y.type_as(y).detach(),
    ],
)
def test_the_index_alone_gives_the_models_outputs(tmp_path, function):
    model = Net(lambda self, x: function(self.conv(x)), conv=nn.Conv2d(3, 4, 1))
    # Some of these need the whole batch.
    export = Export(tmp_path, model, activations=False, check={"accept": ["tkdnn-batch"]})
    assert export.check()["outputs"]["error"] < 1e-6


def test_a_parameter_may_lend_its_dtype(tmp_path):
    def forward(self, x):
        return self.conv((x > 0).type_as(self.conv.weight)) + self.conv.weight.new_ones(1)

    export = checked(tmp_path, Net(forward, conv=nn.Conv2d(3, 4, 1)))
    assert [step["type"] for step in export.index["steps"]] == ["gt", "to", "Conv2d", "add"]


def test_call_exports_a_part_of_the_model(tmp_path):
    model = Net(None, encoder=nn.Sequential(nn.Conv2d(3, 4, 1)), decoder=nn.PReLU())
    export = checked(tmp_path, model, recipe={"call": "encoder"})
    assert (export.files("layers"), export.index["unused"]) == (["encoder-0.bin"], ["decoder"])


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y / y.abs().max().item(),
        lambda y: y if y.flatten()[0] > y.flatten()[1] else -y,
        lambda y: y * y.flatten().tolist()[0],
        lambda y: y + torch.from_numpy(y.numpy() * 2),
        lambda y: (kept := y[y > 0]).view(len(kept), 1),
    ],
)
def test_code_that_depends_on_the_traced_input_is_caught(tmp_path, function):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Net(lambda self, y: function(y)))
    with pytest.raises(CheckError, match=r"the code of '1' depends on the values|frozen-branch"):
        Export(tmp_path, model, (1, 3, 8, 8)).check()


def test_no_file_has_the_name_of_a_windows_device(tmp_path):
    net = Net(lambda self, x: self.aux(x) * self.nul, aux=nn.Conv2d(3, 3, 1))
    net.register_buffer("nul", torch.full((1,), 2.0))
    export = checked(tmp_path, net)
    assert (export.files("layers"), export.files("constants")) == (["aux-.bin"], ["nul-.bin"])
    assert export.files("debug") == ["aux-.bin", "input.bin", "output.bin"]
