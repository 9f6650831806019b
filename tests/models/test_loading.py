import re

import pytest
import torch
import yaml
from torch import nn
from torch.nn.utils import prune

from weightsmith.errors import WeightsmithError
from weightsmith.models.loading import load_leniently, load_strictly
from weightsmith.models.torch_interop import from_state_dict
from weightsmith.schema.model import Load
from weightsmith.schema.source import Rename, Source
from weightsmith.transforms.rename import rename, renaming_for


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def load(module, state, **allowed):
    load_strictly(module, from_state_dict(state), Load(**allowed))
    return module


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_halved_weights_load_into_the_models_own_dtype():
    source = network().bfloat16()
    assert_same_weights(load(network(), source.state_dict()), source.float())


def test_missing_and_unexpected_tensors_are_named():
    state = network().state_dict()
    state["head.bias"] = state.pop("2.bias")
    with pytest.raises(WeightsmithError) as caught:
        load(network(), state)
    assert str(caught.value).splitlines()[1:3] == [
        "  missing from the checkpoint (1 tensor): 2.bias",
        "  unexpected by the model (1 tensor): head.bias",
    ]
    with pytest.raises(WeightsmithError, match="unexpected by the model"):
        load(network(), state, allow_missing=("2.*",))
    loaded = load(network(), state, allow_missing=("2.*",), allow_unexpected=("head.*",))
    assert torch.equal(loaded[0].weight, state["0.weight"])


def test_the_checkpoints_prefix_is_suggested():
    state = network().state_dict(prefix="model.net.") | {"loss.scale": torch.ones(1)}
    with pytest.raises(WeightsmithError, match=r"set source\.strip_prefix: model\.net\.$"):
        load(network(), state)


def test_the_models_prefix_is_suggested():
    with pytest.raises(WeightsmithError, match=r"set source\.rename: \[\{pattern: '\^', to: 'body\.'\}\]"):
        load(nn.ModuleDict({"body": network()}), network().state_dict())


def test_another_shape_is_named_with_both_sizes():
    with pytest.raises(
        WeightsmithError, match=r"0\.weight is \[5, 3\] in the checkpoint and \[4, 3\] in the"
    ):
        load(network(), network(5).state_dict())


def test_a_tie_needs_only_one_of_its_names():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    assert load(model, {"0.weight": torch.ones(5, 3)})[1].weight.eq(1).all()
    with pytest.raises(WeightsmithError, match=r"missing .*0\.weight, 1\.weight"):
        load(model, {"other": torch.ones(1)})


def test_tensors_that_the_model_ties_must_not_differ():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    load(model, {"0.weight": torch.ones(5, 3), "1.weight": torch.ones(5, 3)})
    with pytest.raises(WeightsmithError, match=r"ties 0\.weight to 1\.weight"):
        load(model, {"0.weight": torch.ones(5, 3), "1.weight": torch.zeros(5, 3)})


def test_a_checkpoint_from_before_num_batches_tracked_loads():
    state = {name: tensor for name, tensor in network().state_dict().items() if "tracked" not in name}
    assert torch.equal(load(network(), state)[2].bias, state["2.bias"])


def test_spectral_norm_finds_its_metadata():
    source, model = (nn.utils.spectral_norm(nn.Linear(3, 3)) for _ in range(2))
    assert_same_weights(load(model, source.state_dict()), source)


def test_lazy_modules_take_their_shape_from_the_weights():
    assert load(nn.LazyLinear(2), nn.Linear(7, 2).state_dict()).weight.shape == (2, 7)


def compiled(module):
    return torch.compile(module, backend="eager")


def plain(module):
    return module


def around(wrap):
    return nn.ModuleDict({"body": wrap(nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), network()))})


@pytest.mark.parametrize("saved", [plain, compiled, nn.DataParallel])
@pytest.mark.parametrize("built", [plain, compiled, nn.DataParallel, lambda m: nn.DataParallel(compiled(m))])
def test_wrappers_inside_the_model_may_be_on_either_side(saved, built):
    source = around(saved)
    model = load(around(built), source.state_dict())
    torch.testing.assert_close(
        [*model.state_dict().values()], [*source.state_dict().values()], rtol=0, atol=0
    )


def test_missing_names_are_the_models_and_unexpected_ones_the_checkpoints():
    model = nn.ModuleDict({"body": compiled(nn.Linear(3, 2))})
    state = {"body.weight": torch.ones(2, 3), "body.gain": torch.ones(1)}
    assert load_leniently(model, from_state_dict(state)) == (["body._orig_mod.bias"], ["body.gain"])
    load(model, state, allow_missing=("body.bias",), allow_unexpected=("body.gain",))


def test_a_submodule_that_is_really_named_module_keeps_its_own_tensors():
    def outer():
        layer = nn.Linear(2, 2)
        layer.module = nn.Linear(2, 2)
        return layer

    source = outer()
    assert_same_weights(load(outer(), source.state_dict()), source)
    with pytest.raises(WeightsmithError, match=r"missing .*: module\.weight, module\.bias"):
        load(outer(), nn.Linear(2, 2).state_dict())


def returns_nothing(self, state, strict=True):
    nn.Module.load_state_dict(self, state, strict=strict)


def lacks_strict(self, state):
    return nn.Module.load_state_dict(self, state)


def is_never_strict(self, state):
    nn.Module.load_state_dict(self, state, strict=False)
    return self


def renames(self, state, strict=True):
    nn.Module.load_state_dict(self, {k.removeprefix("old."): v.double() for k, v in state.items()}, strict)


def copies_by_hand(self, state):
    own = self.state_dict()
    for name in state.keys() & own.keys():
        own[name].copy_(state[name])


def assigns(self, state):
    for name, tensor in self.state_dict(keep_vars=True).items():
        tensor.data = state.get(name, tensor.data)


def fills_from_itself(self, state, strict=True):
    own = self.state_dict()
    nn.Module.load_state_dict(self, own | {k: v for k, v in state.items() if k in own})


def hands_over(self, state):
    for name, child in self.named_children():
        child.load_state_dict({k[2:]: v for k, v in state.items() if k.startswith(name)})


LOADERS = [
    returns_nothing,
    lacks_strict,
    is_never_strict,
    renames,
    copies_by_hand,
    assigns,
    fills_from_itself,
    hands_over,
]


def loading_with(loader):
    return type("Net", (nn.Sequential,), {"load_state_dict": loader})(*network())


@pytest.mark.parametrize("loader", LOADERS)
def test_a_models_own_loader_is_used_and_held_to_account(loader):
    source, prefix = network(), "old." if loader is renames else ""
    state = source.state_dict(prefix=prefix)
    assert_same_weights(load(loading_with(loader), state), source)

    del state[f"{prefix}2.bias"]
    state[f"{prefix}head.bias"] = torch.ones(2)
    found = load_leniently(loading_with(loader), from_state_dict(state))
    assert found == (["2.bias"], [f"{prefix}head.bias"])
    loaded = load(loading_with(loader), state, allow_missing=("2.bias",), allow_unexpected=("*head.*",))
    assert torch.equal(loaded[2].weight, source[2].weight)


def test_a_loader_that_reports_may_drop_and_add_but_not_leave_a_parameter_random():
    def upgrades(self, state, strict=True):
        del state["legacy"]
        state.setdefault("1.running_var", torch.ones(4))
        return nn.Module.load_state_dict(self, self.state_dict() | state, strict)

    state = network().state_dict() | {"legacy": torch.ones(1)}
    del state["1.running_var"]
    load(loading_with(upgrades), state)
    del state["0.weight"]
    with pytest.raises(WeightsmithError, match=r"missing .*: 0\.weight\n"):
        load(loading_with(upgrades), state)


def test_a_layer_that_the_loader_makes_anew_must_be_loaded_too():
    def resizes(self, state, strict=True):
        self[2] = nn.Linear(4, len(state["2.weight"]))
        return nn.Module.load_state_dict(self, state, strict)

    state = network().state_dict() | {"2.weight": torch.ones(7, 4), "2.bias": torch.ones(7)}
    assert load(loading_with(resizes), state)[2].bias.tolist() == [1] * 7
    del state["2.bias"]
    assert load_leniently(loading_with(resizes), from_state_dict(state)) == (["2.bias"], [])


def test_a_loader_that_skips_other_shapes_is_caught():
    def skips(self, state):
        own = self.state_dict()
        nn.Module.load_state_dict(self, {k: v for k, v in state.items() if v.shape == own[k].shape}, False)

    with pytest.raises(WeightsmithError, match=r"0\.weight is \[5, 3\] in the checkpoint"):
        load(loading_with(skips), network(5).state_dict())


def test_a_loader_that_adds_the_wrapper_itself_gets_the_names_as_they_are():
    class Net(nn.ModuleDict):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(
                {k.replace(".", "._orig_mod."): v for k, v in state.items()}, strict
            )

    layer = nn.Linear(3, 2)
    model = load(Net({"body": compiled(nn.Linear(3, 2))}), layer.state_dict(prefix="body."))
    assert torch.equal(model.body.weight, layer.weight)


NORMS = {
    "weight_norm": (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm),
    "spectral_norm": (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm),
}


def layers(*norms):
    return nn.Sequential(*(norm(nn.Linear(3, 3)) for norm in norms))


def refusal(model, state):
    with pytest.raises(WeightsmithError) as caught:
        load(model, state)
    assert "allow_missing" not in str(caught.value)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("style", [0, 1])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_on_one_side_only_is_named(name, style):
    norm = NORMS[name][style]
    assert f"set source.fold: [{name}]" in refusal(layers(plain), layers(norm).state_dict())
    assert f"out of the model too, set source.fold: [{name}]" in refusal(
        layers(norm), layers(plain).state_dict()
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("names", "saved"),
    [(["weight_norm"] * 2, 1), (["spectral_norm"], 0), (["spectral_norm"], 1), ([*NORMS], 0), ([*NORMS], 1)],
)
def test_the_rules_that_are_offered_for_another_spelling_make_the_same_model(names, saved):
    source, model = (layers(*(NORMS[name][style] for name in names)).eval() for style in (saved, 1 - saved))
    offered = re.findall(r"source\.rename: (.*)", refusal(model, source.state_dict()))
    rules = tuple(Rename(**rule) for text in offered for rule in yaml.safe_load(text))
    weights = from_state_dict(source.state_dict())
    load_strictly(model, rename(weights, renaming_for(weights, Source("net.pt", rename=rules))), Load())
    x = torch.randn(2, 3)
    torch.testing.assert_close(model(x), source(x))


def test_a_mask_that_was_consumed_or_is_left_over_is_named():
    def softly_masked(layer):
        layer.mask_weight = nn.Parameter(torch.ones(3, 3))
        return layer

    pruned = layers(lambda layer: prune.identity(layer, "weight"))
    assert "without pruning" in refusal(pruned, layers(plain).state_dict())
    assert "take source.mask out" in refusal(layers(softly_masked), layers(plain).state_dict())
    assert "{soft: mask_weight," in refusal(layers(plain), layers(softly_masked).state_dict())


def test_another_models_weights_point_to_the_entry():
    assert "source.weights" in refusal(network(), nn.ModuleDict({"critic": nn.GRU(2, 2)}).state_dict())
    assert "source.weights" in refusal(layers(plain), nn.Sequential(nn.Linear(5, 5)).state_dict())
