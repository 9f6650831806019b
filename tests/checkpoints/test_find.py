"""Finding the weights, with a test for each family of checkpoints."""

import argparse
import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from tests.checkpoints.oracle import adam_state, assert_same, network, refusal, saved, weights_of
from weightsmith.checkpoints.find import candidates, entry_at, find_weights, top_level_keys
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.search.pitfalls import loader_findings
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = network()
RAW = MODEL.state_dict()
EMA = {name: tensor + 1 for name, tensor in RAW.items()}
ADAM = adam_state(MODEL)
MASK = {"0-weight": (RAW["0.weight"] > 0).float()}


@pytest.fixture
def opened(tmp_path):
    return lambda tree: open_checkpoint(saved(tmp_path / "model.ckpt", tree))


@pytest.mark.parametrize(
    ("place", "tree"),
    [
        ("", RAW),
        ("", MODEL),
        ("", {**RAW, "epoch": 3, "optimizer": ADAM, "metrics": {"top1": torch.tensor(0.5)}}),
        ("model", {"model": RAW, "iteration": 9, "optimizer": ADAM, "learning_rate": 1e-4}),
        ("net", {"net": RAW, "opt": ADAM, "loss": torch.tensor(0.1), "rng": torch.get_rng_state()}),
        (
            "net",
            {"net": RAW, "optimizer": torch.optim.SGD(MODEL.parameters()), "best": {"a": torch.tensor(1.0)}},
        ),
        ("model", {"model": RAW, "state_dict": RAW}),
        ("model", {"model": RAW, "curves": {"train": np.ones(9)}, "samples": [torch.ones(3)]}),
        ("state/model", {"state": {"model": RAW, "optimizers": {"Adam": ADAM}}}),
        ("0", (RAW, ADAM, 7)),
        ("net", argparse.Namespace(net=RAW, epoch=2)),
        ("state_dict", {"state_dict": RAW, "mask": MASK}),
        ("model", {"model": RAW, "criterion": {"weight": torch.ones(5)}}),
    ],
)
def test_the_only_candidate(opened, place, tree):
    found, weights = find_weights(opened(tree), None)
    assert found == place
    assert_same(weights, RAW)
    assert weights.extras == {}


@pytest.mark.parametrize(
    ("raw", "ema", "tree"),
    [
        (
            "state_dict",
            "state_dict_ema",
            {"args": argparse.Namespace(lr=1), "state_dict": RAW, "state_dict_ema": EMA},
        ),
        (
            "model",
            "extra_state/ema",
            {"model": RAW, "extra_state": {"ema": EMA}, "last_optimizer_state": ADAM},
        ),
        ("params", "params_ema", {"params": RAW, "params_ema": EMA}),
        (
            "state_dict",
            "callbacks/EMA{'on': 'val/loss'}",
            {"state_dict": RAW, "callbacks": {"EMA{'on': 'val/loss'}": EMA}},
        ),
        ("state_dict", "callbacks/Best", {"state_dict": RAW, "callbacks": {"Best": EMA}}),
    ],
    ids=["timm", "fairseq", "BasicSR", "EMA callback", "other callback"],
)
def test_raw_and_ema_must_be_chosen_between(opened, raw, ema, tree):
    path = opened(tree).path
    message = refusal(path)
    assert f"'{raw}' (8 tensors, " in message
    assert f"'{ema}' (8 tensors, " in message
    assert "source.weights" in message
    assert_same(weights_of(path, raw), RAW)
    assert_same(weights_of(path, ema), EMA)


def test_lightning(opened):
    state = {f"model.{name}": tensor for name, tensor in RAW.items()}
    options = {
        "cfg": OmegaConf.create({"a": [1]}),
        "net": network(),
        "act": torch.relu,
        "root": Path("/data"),
    }
    checkpoint = opened(
        {"epoch": 1, "state_dict": state, "optimizer_states": [ADAM], "hyper_parameters": options}
    )
    assert_same(find_weights(checkpoint, None)[1], state)
    assert "omegaconf.dictconfig.DictConfig" in checkpoint.classes
    assert top_level_keys(checkpoint) == ["epoch", "state_dict", "optimizer_states", "hyper_parameters"]


@pytest.mark.parametrize("place", ["model", "ema"])
def test_yolo(opened, place):
    model = copy.deepcopy(MODEL).half()
    model.register_buffer("grid", torch.ones(2), persistent=False)
    model.register_buffer("unset", None)
    model.stride = torch.tensor([8.0, 16.0])
    model.add_module("shared", model[0])
    model.add_module("absent", None)
    model[1].owner = [model]
    checkpoint = opened({"epoch": -1, "model": None, "ema": None, "optimizer": None} | {place: model})
    found, weights = find_weights(checkpoint, None)
    assert found == place
    assert_same(weights, model.state_dict())
    assert weights["shared.weight"] is weights["0.weight"]
    assert "wants the module back" in loader_findings(checkpoint, entry_at(checkpoint, place))[0].message
    assert f"There are some at: '{place}'" in refusal(checkpoint.path, "ema" if place == "model" else "model")


def test_mmengine_says_that_its_names_are_swapped(opened):
    checkpoint = opened(
        {"meta": {}, "state_dict": EMA, "ema_state_dict": RAW, "message_hub": {"x": np.ones(4)}}
    )
    assert "state_dict holds the EMA weights" in refusal(checkpoint.path)
    assert_same(find_weights(checkpoint, "state_dict")[1], EMA)


def test_rvc(opened):
    checkpoint = opened({"weight": RAW, "config": [1025, [3, 7]], "sr": "40k", "f0": 1, "version": "v2"})
    assert find_weights(checkpoint, None)[0] == "weight"
    assert to_plain(entry_at(checkpoint, "config")) == [1025, [3, 7]]
    assert (
        "copy: [config, sr, f0, version]"
        in loader_findings(checkpoint, entry_at(checkpoint, "weight"))[0].message
    )


@pytest.mark.parametrize("prefix", ["state_dict/", ""])
def test_stable_diffusion(opened, prefix):
    raw = {
        "model.diffusion_model.out.0.weight": torch.ones(3),
        "cond_stage_model.position_ids": torch.arange(4),
    }
    average = {"model_ema.decay": torch.tensor(0.9), "model_ema.diffusion_modelout0weight": torch.zeros(3)}
    path = opened({"state_dict": raw | average} if prefix else raw | average).path
    assert f"'{prefix}no_ema' (2 tensors" in refusal(path)
    assert_same(weights_of(path, f"{prefix}no_ema"), raw)
    assert_same(
        weights_of(path, f"{prefix}model_ema"), raw | {"model.diffusion_model.out.0.weight": torch.zeros(3)}
    )
    assert_same(weights_of(path, prefix or "/"), raw | average)


PLACEHOLDERS = {
    name: torch.ones(0) if name.endswith(("weight", "bias")) else each for name, each in RAW.items()
}


@pytest.mark.parametrize(
    "tree",
    [
        {
            "module": PLACEHOLDERS,
            "ds_version": "0.14",
            "param_shapes": [{"0.weight": torch.Size([3, 2, 3, 3])}],
        },
        {"module": RAW | {"2.weight": torch.ones(0)}, "ds_config": {}},
        {"module": None, "ds_version": "0.14"},
        {"optimizer_state_dict": {"fp32_flat_groups": [torch.ones(9)]}, "ds_version": "0.14"},
        PLACEHOLDERS,
    ],
)
def test_deepspeed_zero_3_is_refused(opened, tree):
    assert "zero_to_fp32" in refusal(opened(tree).path)


def test_deepspeed_folders_and_lower_stages(opened, tmp_path):
    assert_same(find_weights(opened({"module": RAW, "ds_version": "0.14"}), None)[1], RAW)
    (tmp_path / "zero_to_fp32.py").touch()
    assert "Run DeepSpeed's zero_to_fp32.py" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "is quantized"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.nn.UninitializedParameter(), "lazy module"),
        (lambda: torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "dtype float4_e2m1fn_x2"),
    ],
)
def test_a_tensor_without_values_matters_only_among_the_weights(opened, make, cause):
    message = refusal(opened({**RAW, "odd.weight": make()}).path)
    assert "'odd.weight'" in message
    assert cause in message
    assert_same(weights_of(opened({"model": RAW, "other": {"a": make()}}).path, "model"), RAW)


def test_a_dynamically_quantized_model_is_refused(opened):
    model = torch.ao.quantization.quantize_dynamic(network())
    assert "is quantized" in refusal(opened(model.state_dict()).path)


def test_masks(opened):
    checkpoint = opened({"net": RAW, "ticket": MASK, "masks": {"0-weight": MASK["0-weight"].bool()}})
    assert [each.place for each in candidates(checkpoint)] == ["net", "ticket"]
    assert find_weights(checkpoint, None, ignore=["ticket"])[0] == "net"
    assert find_weights(checkpoint, "masks")[1]["0-weight"].dtype.name == "bool"
    assert_same(find_weights(opened({"mask": MASK, "round": 2}), None)[1], MASK)
    assert_same(find_weights(opened({**RAW, "ticket": MASK}), None, ignore=["ticket"])[1], RAW)


@pytest.mark.parametrize(
    ("tree", "places"),
    [
        ({"backbone": RAW, "mask": {"conv.weight": torch.ones(7, 7)}}, ["backbone", "mask"]),
        ({"model": {"codes": torch.arange(9)}, "stats": {"mean": torch.ones(3)}}, ["model", "stats"]),
        ({"model": {"kernel": np.ones(9)}, "stats": {"mean": torch.ones(3)}}, ["model", "stats"]),
        ({"hparams": {"net": MODEL}, "model": MODEL, "ema": EMA}, ["model", "ema"]),
    ],
)
def test_weights_are_not_mistaken_for_bookkeeping(opened, tree, places):
    assert [each.place for each in candidates(opened(tree))] == places


def test_metadata_and_extra_state(opened):
    state = network().state_dict()
    state["1._extra_state"] = {"scale": torch.ones(2), "options": argparse.Namespace(a=1)}
    checkpoint = opened(state)
    place, weights = find_weights(checkpoint, None)
    assert (place, top_level_keys(checkpoint), weights.metadata) == ("", [], state._metadata)
    assert weights.extras["1._extra_state"]["options"] == {"a": 1}
    assert weights.extras["1._extra_state"]["scale"].array().tolist() == [1, 1]


def test_plain_entries_among_tensors_survive_in_a_state_dict_that_is_asked_for(opened):
    state = {"weight": torch.ones(2), "version": 3}
    assert find_weights(opened({"model": state}), None)[1].extras == {"version": 3}
    assert find_weights(opened(state), "/")[1].extras == {"version": 3}
    assert (find_weights(opened(state), None)[1].extras, top_level_keys(opened(state))) == ({}, ["version"])


def test_several_models_can_be_taken_together(opened):
    path = opened({"G": RAW, "D": MODEL, "optimizer": ADAM, "step": 1}).path
    assert_same(weights_of(path, "/"), {f"{key}.{name}": RAW[name] for key in "GD" for name in RAW})
    assert_same(weights_of(path, "D/1"), MODEL[1].state_dict())
    assert "would be named 'a.b'" in refusal(
        opened({"a.b": torch.ones(2), "a": {"b": torch.ones(2)}}).path, "/"
    )


def test_tensors_beside_a_smaller_dict_are_a_candidate_too(opened):
    checkpoint = opened({"embedding": torch.ones(99), "stats": {"mean": torch.ones(3)}})
    assert [each.place for each in candidates(checkpoint)] == ["", "stats"]


def test_places_that_are_not_there(opened):
    path = opened({"state_dict": {"model.a": torch.ones(2)}, "epoch": 1}).path
    assert "Did you mean 'state_dict'?" in refusal(path, "statedict")
    assert "source.strip_prefix" in refusal(path, "state_dict/model")
    assert "no tensors at 'epoch'" in refusal(path, "epoch")
    assert "Leave source.weights out" in refusal(opened(RAW).path, "state_dict")
    with pytest.raises(WeightsmithError, match="has no 'step' at its top level"):
        entry_at(opened({"model": RAW}), "step")


def test_files_without_weights(opened):
    assert "holds no tensors. Its entries are 'epoch'" in refusal(opened({"epoch": 1}).path)
    assert "holds no tensors" in refusal(opened(None).path)
    assert "an optimizer's state, but no weights" in refusal(opened(ADAM).path)
    assert "an optimizer's state, but no weights" in refusal(
        opened({"opt": ADAM, "loss": torch.tensor(1.0)}).path
    )
