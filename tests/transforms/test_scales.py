"""Which elements share a scale, and what else a quantized checkpoint holds."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.staging import Staged
from weightsmith.engine.convert import convert
from weightsmith.errors import WeightsmithError

FP8 = torch.float8_e4m3fn
ONE = torch.ones(1)
LAYER = {"a.fc.weight": torch.ones(2, 4).to(FP8), "a.fc.weight_scale": ONE / 2}


@pytest.fixture
def fold(tmp_path):
    torch.manual_seed(0)

    def run(state, *settings, scheme=None):
        (tmp_path / "in").mkdir(exist_ok=True)
        save_file({name: tensor.clone() for name, tensor in state.items()}, tmp_path / "in/model.safetensors")
        if scheme:
            (tmp_path / "in/config.json").write_text(json.dumps({"quantization_config": scheme}))
        convert(str(tmp_path / "in"), tmp_path / "out.pt", ["source.fold=[scales]", *settings])
        return torch.load(tmp_path / "out.pt")

    return run


def quantized(shape, block, name="fc.weight", suffix="_scale", squeeze=False):
    """A layer with one scale for each block, and the values that it stands for."""
    weight = torch.randn(shape).to(FP8)
    scale = factors = torch.rand([-(-size // length) for size, length in zip(shape, block, strict=True)])
    for axis, length in enumerate(block):
        factors = factors.repeat_interleave(length, axis).narrow(axis, 0, shape[axis])
    return {name: weight, name + suffix: scale.squeeze() if squeeze else scale}, weight.float() * factors


def groups(*settings):
    found = {f"group_{index}": each for index, each in enumerate(settings)}
    return {"quant_method": "compressed-tensors", "config_groups": found}


def linear(**weights):
    return groups({"targets": ["Linear"], "weights": weights})


@pytest.mark.parametrize(
    ("shape", "block", "keys"),
    [
        ((700, 448), (700, 448), {"squeeze": True}),
        ((700, 448), (1, 448), {"squeeze": True}),
        ((64, 16), (64, 1), {"squeeze": True}),
        ((16, 16), (16, 1), {}),
        ((700, 448), (1, 32), {}),
        ((700, 448), (128, 128), {"suffix": "_scale_inv"}),
        ((3, 8, 16), (1, 1, 16), {"squeeze": True}),
    ],
)
def test_a_layout_that_the_shapes_settle(fold, shape, block, keys):
    state, wanted = quantized(shape, block, **keys)
    found = fold(state | {"fc.input_scale": ONE, "b": ONE})
    torch.testing.assert_close(dict(found), {"fc.weight": wanted, "b": ONE}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "block", "keys", "scheme"),
    [
        ((8, 192), (1, 96), {}, linear(strategy="group", group_size=96)),
        ((8, 192), (1, 128), {}, linear(group_size=128)),
        ((8, 128), (1, 96), {}, linear(strategy="group", group_size=96)),
        ((16, 16), (1, 16), {"squeeze": True}, linear(strategy="channel")),
        ((200, 256), (160, 192), {}, linear(strategy="block", block_structure=[160, 192])),
        ((100, 100), (64, 64), {}, linear(strategy="block", block_structure="64x64")),
        ((192, 192), (128, 128), {"suffix": "_scale_inv"}, {"quant_method": "fp8"}),
        ((2, 192, 192), (1, 96, 96), {"suffix": "_scale_inv"}, {"weight_block_size": [96, 96]}),
    ],
)
def test_any_other_is_refused_unless_the_recipe_or_the_configuration_says(fold, shape, block, keys, scheme):
    state, wanted = quantized(shape, block, **keys)
    with pytest.raises(WeightsmithError, match=r"such as 'source\.scale_block=\["):
        fold(state)
    assert torch.equal(fold(state, f"source.scale_block={list(block)}")["fc.weight"], wanted)
    assert torch.equal(fold(state, scheme=scheme)["fc.weight"], wanted)


def test_stacked_experts_are_as_transformers_dequantizes_them(fold):
    state, _ = quantized((3, 64, 96), (1, 32, 48), "experts.down_proj", "_scale_inv")
    wanted = Fp8Dequantize(None).convert(
        {"weight": state["experts.down_proj"], "weight_scale_inv": state["experts.down_proj_scale_inv"]}
    )
    state["experts.down_proj_activation_scale"] = torch.ones(3)
    found = fold(state, scheme={"quant_method": "fp8", "weight_block_size": [32, 48]})
    torch.testing.assert_close(dict(found), {"experts.down_proj": wanted["weight"]}, rtol=0, atol=0)


def test_each_module_gets_the_group_that_names_it(fold):
    first, first_values = quantized((4, 192), (1, 96), "up.weight")
    second, second_values = quantized((4, 192), (1, 128), "down.weight")
    scheme = groups(
        {"targets": ["re:.*up$"], "weights": {"strategy": "group", "group_size": 96}},
        {"targets": ["Linear"], "weights": {"strategy": "group", "group_size": 128}},
    )
    found = fold(first | second, scheme=scheme)
    assert torch.equal(found["up.weight"], first_values) and torch.equal(found["down.weight"], second_values)


@pytest.mark.parametrize(
    ("settings", "scheme", "message"),
    [
        ([], {"weight_block_size": [128, 128]}, r"blocks of \[128, 128\] in config.json"),
        (["source.scale_block=[1,64]"], None, r"blocks of \[1, 64\] in source.scale_block"),
        (["source.scale_block=[0,32]"], None, "positive, or -1"),
        ([], groups({"targets": ["re:("]}), "no valid pattern"),
    ],
)
def test_blocks_that_contradict_the_scales_are_refused(fold, settings, scheme, message):
    with pytest.raises(WeightsmithError, match=message):
        fold(quantized((4, 448), (1, 32))[0], *settings, scheme=scheme)


@pytest.mark.parametrize(
    ("names", "stay"),
    [
        (["a.q_scale", "a.k_scale", "a.v_scale", "a.k_zero_point"], False),
        (["a.k_proj.k_scale", "a.v_proj.v_scale"], False),
        (["a.kv_scale"], False),
        (["a.q_scale", "a.k_scale", "logit_scale"], True),
    ],
)
def test_a_caches_scales_go_and_a_models_own_stay(fold, names, stay):
    found = fold(LAYER | dict.fromkeys(names, ONE))
    assert set(found) == {"a.fc.weight", *(names if stay else ())}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"a.fc.pre_quant_scale": torch.ones(4)}, "pre_quant_scale' has a say"),
        ({"a.fc.weight_global_scale": ONE}, "weight_global_scale' has a say"),
        ({"b.compressed": torch.ones(4).to(FP8), "b.weight_scale": ONE}, "'b.weight_scale' has a say"),
        ({"b.weight": torch.ones(2, 2, dtype=torch.int32), "b.scales": ONE}, "packed"),
        ({"b.weight": torch.ones(2, 2, dtype=torch.int8), "b.weight_scale": ONE.to(FP8)}, "packed"),
        ({"b.up_blocks": ONE.byte(), "b.up_scales": ONE.byte()}, "packed"),
        ({"a.fc.weight_format": torch.tensor(2, dtype=torch.uint8)}, "reordered"),
        ({"a.fc.weight_zero_point": torch.ones(2)}, "doesn't fit"),
    ],
)
def test_what_cannot_be_folded_is_named(fold, more, message):
    with pytest.raises(WeightsmithError, match=message):
        fold(LAYER | more)


@pytest.mark.parametrize(
    ("state", "keys"),
    [
        (LAYER, {"drop": ["*_scale"]}),
        (LAYER | {"a.fc.weight": torch.ones(2, 4, dtype=torch.int8)}, {"keep": ["*.weight"]}),
        (LAYER | {"a.fc.weight_scale": 0.5}, {"dtype": "float16"}),
        ({"weight": LAYER["a.fc.weight"], "w_scales": ONE}, {"dtype": "float16"}),
    ],
)
@pytest.mark.parametrize("name", ["direct", "child"])
def test_weights_are_not_parted_from_their_scales(tmp_path, state, keys, name):
    torch.save(state, tmp_path / "in.pt")
    plain = {"format": "torch"}
    artifacts = {"whole": plain, "direct": plain | keys, "child": plain | keys | {"from": "whole"}}
    staged = Staged(tmp_path, {"source": {"path": "in.pt"}, "artifacts": artifacts}, name)
    assert "`source.fold: [scales]`" in staged.failures()["unfolded-scales"]


def test_a_graph_is_not_made_of_weights_whose_scales_the_model_ignores(tmp_path):
    torch.save({"weight": LAYER["a.fc.weight"], "weight_scale": ONE / 2}, tmp_path / "in.pt")
    recipe = {
        "source": {"path": "in.pt"},
        "model": {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 2, "bias": False},
        "load": {"allow_unexpected": ["*_scale"]},
        "inputs": {"x": {"shape": [2, 4]}},
        "artifacts": {"it": {"format": "torchscript"}},
    }
    assert list(Staged(tmp_path, recipe).failures()) == ["unfolded-scales"]


@pytest.mark.filterwarnings("ignore")
def test_a_folded_linear_of_torch_ao_loads_strictly(tmp_path):
    plain = torch.nn.Sequential(torch.nn.Linear(8, 3))
    quantized = torch.ao.quantization.quantize_dynamic(plain, {torch.nn.Linear})
    torch.save(quantized.state_dict(), tmp_path / "in.pt")
    convert(str(tmp_path / "in.pt"), tmp_path / "out.pt", ["source.fold=[scales]"])
    plain.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert torch.equal(plain[0].weight, quantized[0].weight().dequantize())
