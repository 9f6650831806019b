import pytest
import torch
from torch import nn

from weightsmith.errors import WeightsmithError
from weightsmith.models.bridge import from_state_dict
from weightsmith.models.loading import load_strictly
from weightsmith.schema.model import Load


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
