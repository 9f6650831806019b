import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

from weightsmith.errors import WeightsmithError
from weightsmith.models.torch_interop import to_state_dict
from weightsmith.schema.conform import conform
from weightsmith.schema.source import Source
from weightsmith.transforms.source import load_source

WEIGHT = torch.tensor([[-1.0, 2.0], [float("nan"), -4.0]])
MASK = torch.tensor([[0.0, 1.0], [0.0, 1.0]])
TICKET = torch.tensor([[0.0, 2.0], [0.0, -4.0]])
SOFT = {"soft": "mask_weight", "initial_value": -0.1}


@pytest.fixture
def load(tmp_path):
    def load(checkpoint, masks=None, **keys):
        torch.save(checkpoint, tmp_path / "model.pt")
        if masks is not None:
            torch.save(masks, tmp_path / "mask.pt")
            keys.setdefault("mask", {"path": "mask.pt"})
        source = conform({"path": "model.pt"} | keys, Source, tmp_path)
        return to_state_dict(load_source(source, tmp_path.joinpath).weights)

    return load


def same_bits(found, expected):
    return found.dtype == expected.dtype and torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize(
    "mask_name",
    [
        "module_list.0.Conv2d.weight",
        "module_list-0-Conv2d-weight",
        "module.module_list.0.Conv2d.weight",
        "module-module_list-0-Conv2d-weight",
        "module_list.0.Conv2d.weight_mask",
    ],
)
def test_a_hard_mask_finds_its_tensor_and_leaves_positive_zeros(load, prefix, mask_name):
    state = {f"{prefix}module_list.0.Conv2d.weight": WEIGHT, f"{prefix}module_list.0.Conv2d.bias": WEIGHT[0]}
    found = load(state, {mask_name: MASK})
    assert same_bits(found["module_list.0.Conv2d.weight"], TICKET)
    assert same_bits(found["module_list.0.Conv2d.bias"], WEIGHT[0])


@pytest.mark.parametrize("mask", [MASK.bool(), MASK.byte(), MASK.long(), MASK.bfloat16(), MASK.numpy()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embedded_masks_of_any_type_are_not_taken_for_weights(load, mask, dtype):
    found = load({"net": {"w": WEIGHT.to(dtype)}, "mask": {"w": mask}, "epoch": 1}, mask={"key": "mask"})
    assert list(found) == ["w"]
    assert same_bits(found["w"], TICKET.to(dtype))


def test_masks_embedded_in_a_bare_state_dict_are_not_kept(load):
    found = load({"w": WEIGHT, "b": WEIGHT[0], "mask": {"w": MASK}}, mask={"key": "mask"})
    assert list(found) == ["w", "b"]
    assert same_bits(found["w"], TICKET)


def test_masks_in_other_containers_and_under_keys(load, tmp_path):
    save_file({"w": MASK.bool()}, tmp_path / "mask.safetensors")
    np.savez(tmp_path / "mask.npz", w=MASK.numpy())
    torch.save({"round": 3, "masks": {"w": MASK.bool()}}, tmp_path / "wrapped.pt")
    torch.save({"model": {"w": WEIGHT}, "run": {"mask": {"w": MASK}}}, tmp_path / "other.pt")
    torch.save({"model": {"w": WEIGHT}, "mask": {"w": MASK}}, tmp_path / "whole.pt")
    masks = [{"path": name} for name in ("mask.safetensors", "mask.npz", "wrapped.pt", "whole.pt")]
    for mask in [*masks, {"path": "other.pt", "key": "run/mask"}]:
        assert same_bits(load({"w": WEIGHT}, mask=mask)["w"], TICKET)


def test_a_file_with_several_sets_of_tensors_asks_for_the_masks_key(load):
    with pytest.raises(WeightsmithError, match=r"source\.mask\.key") as error:
        load({"w": WEIGHT}, {"round1": {"w": MASK * 0}, "round2": {"w": MASK}})
    assert "source.weights" not in str(error.value)


@pytest.mark.parametrize("names", [("net-fc-weight", "teacher-fc-weight"), ("head.weight",), ("fc-weight",)])
def test_masks_follow_the_renaming(load, names):
    state = {"net.fc.weight": WEIGHT, "teacher.fc.weight": WEIGHT + 1}
    rules = [{"pattern": r"^fc\.", "to": "head."}]
    found = load(state, dict.fromkeys(names, MASK), strip_prefix="net", rename=rules)
    assert list(found) == ["head.weight"]
    assert same_bits(found["head.weight"], TICKET)


def test_masks_serve_the_copy_that_strip_prefix_keeps(load):
    state = {"fc.w": WEIGHT + 1, "ema.fc.w": WEIGHT, "aux.w": WEIGHT}
    assert same_bits(load(state, {"fc-w": MASK}, strip_prefix="ema")["fc.w"], TICKET)
    with pytest.raises(WeightsmithError, match="strip_prefix leaves out"):
        load(state, {"aux-w": MASK}, strip_prefix="ema")


def test_a_renaming_that_shifts_layers_shifts_their_masks(load):
    rules = [{"pattern": "^1", "to": "2"}, {"pattern": "^0", "to": "1"}]
    found = load({"0.w": torch.ones(2, 2), "1.w": WEIGHT}, {"1-w": MASK}, rename=rules)
    assert found["1.w"].all()
    assert same_bits(found["2.w"], TICKET)


def test_names_with_dashes_of_their_own(load):
    assert same_bits(load({"block-1.w": WEIGHT}, {"block-1-w": MASK})["block-1.w"], TICKET)
    state = {"a-b.w": WEIGHT, "a.b.w": torch.ones(2, 2)}
    assert load(state, {"a-b.w": MASK})["a.b.w"].all()
    with pytest.raises(WeightsmithError, match="could be for any of"):
        load(state, {"a-b-w": MASK})


def test_a_mask_holds_for_every_name_of_a_tied_tensor(load):
    found = load({"embed": WEIGHT, "head": WEIGHT}, {"head": MASK})
    assert found["embed"] is found["head"]
    assert same_bits(found["embed"], TICKET)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"fc-weight": MASK, "fc2-weight": MASK}, r"1 mask of 2: fc2-weight\. The nearest is 'fc\.weight'"),
        ({"fc-weight": MASK.flatten()}, r"'fc-weight' has shape \[4\], but 'fc.weight' has \[2, 2\]"),
        ({"fc-weight": MASK * 0.5}, "'fc-weight' holds 0.5"),
        ({"fc-weight": MASK * float("nan")}, "holds nan"),
        ({}, "mask.pt"),
    ],
)
def test_a_wrong_hard_mask_is_refused(load, masks, message):
    with pytest.raises(WeightsmithError, match=message):
        load({"fc.weight": WEIGHT}, masks)


def test_a_missing_key_is_named(load):
    with pytest.raises(WeightsmithError, match=r"source\.mask\.key.*'masks'"):
        load({"model": {"w": WEIGHT}, "mask": {"w": MASK}}, mask={"key": "masks"})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_soft_mask_scales_the_ticket_and_its_tensors_go(load, dtype):
    torch.manual_seed(0)
    weight, gates = torch.randn(2, 40, 40).to(dtype)
    gates[0] = 0
    state = {"c.weight": weight, "c.mask_weight": gates, "c.init_weight": weight + 1, "fc.init_weight": MASK}
    found = load(state, mask=SOFT)
    assert list(found) == ["c.weight", "fc.init_weight"]
    factor = 1 / torch.tensor(-0.1, dtype=torch.float64).sigmoid().item()
    assert round(factor, 5) == 2.10517
    assert same_bits(found["c.weight"], weight * (gates > 0) * factor + 0.0)


@pytest.mark.parametrize(
    ("state", "mask", "message"),
    [
        ({"weight": WEIGHT, "mask_weights": MASK}, SOFT, "Did you mean 'mask_weights'"),
        ({"c.kernel": WEIGHT, "c.mask_weight": MASK}, SOFT, "no floating 'c.weight'"),
        ({"weight": WEIGHT, "mask_weight": MASK[0]}, SOFT, "has shape"),
        ({"weight": (MASK * 6e4).half(), "mask_weight": MASK}, SOFT, "overflows float16"),
        ({"weight": WEIGHT, "mask_weight": MASK}, SOFT | {"initial_value": -1000}, "too large"),
        ({"weight": WEIGHT}, SOFT | {"soft": "weight"}, "not its weight"),
    ],
)
def test_a_wrong_soft_mask_is_refused(load, state, mask, message):
    with pytest.raises(WeightsmithError, match=message):
        load(state, mask=mask)


def test_torchs_prune_pairs_merge_without_a_setting(load):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 2))
    prune.l1_unstructured(model[0], "weight", 0.5)
    prune.l1_unstructured(model[0], "bias", 0.5)
    prune.custom_from_mask(model[2], "weight", torch.tensor([0, 0.3] * 8).reshape(2, 8))
    found = load(nn.DataParallel(model).state_dict())
    for layer, name in ((0, "weight"), (0, "bias"), (2, "weight")):
        prune.remove(model[layer], name)
    assert found.keys() == model.state_dict().keys()
    assert "1.weight_orig" in found
    assert all(same_bits(found[name], tensor + 0.0) for name, tensor in model.state_dict().items())


def test_a_hard_mask_applies_on_top_of_a_prune_pair(load):
    state = {"fc.weight_orig": torch.ones(2, 2), "fc.weight_mask": MASK}
    assert load(state, {"fc-weight": MASK.T})["fc.weight"].tolist() == [[0, 0], [0, 1]]


def test_a_prune_pair_beside_its_product_is_ambiguous(load):
    with pytest.raises(WeightsmithError, match="unclear which"):
        load({"weight": WEIGHT, "weight_orig": WEIGHT, "weight_mask": MASK})
