import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.runner import ModelRunner
from weightsmith.models.seeding import seed_everything, seeded
from weightsmith.models.session import ModelSession
from weightsmith.models.torch_interop import from_state_dict, to_state_dict
from weightsmith.schema.model import Input, Load, ModelSpec


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.bn = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 3, bias=False)
        self.head.weight = self.fc.weight
        self.register_buffer("unset", torch.tensor(torch.nan))
        self.labels = ["cat"]

    def forward(self, x):
        return self.head(self.bn(self.fc(x)))

    def get_extra_state(self):
        return self.labels

    def set_extra_state(self, labels):
        self.labels = labels


def on_meta():
    with torch.device("meta"):
        return nn.Linear(3, 3)


def session_of(state=None, target=f"{__name__}.Network", **keys):
    spec = ModelSpec(source="model", model={"_target_": target}, **keys)
    return ModelSession(spec, None if state is None else from_state_dict(state))


def snapshot(session):
    return to_state_dict(session.weights())


def assert_holds(model, state):
    assert model.module.labels == state["_extra_state"]
    for name, tensor in state.items():
        if name != "_extra_state":
            torch.testing.assert_close(
                model.module.state_dict()[name], tensor, rtol=0, atol=0, equal_nan=True
            )


def other_state():
    return snapshot(session_of(seed=9)) | {"_extra_state": ["dog"]}


def test_the_model_is_loaded_in_eval_mode_on_the_recipes_threads():
    session = session_of(other_state(), threads=2)
    assert_holds(session.reference(), other_state())
    assert not any(module.training for module in session.reference().module.modules())
    assert session_of(threads=2) and torch.get_num_threads() == 2
    assert session_of() and torch.get_num_threads() == 1


def test_the_seed_decides_the_constructors_weights():
    first, again, other = (session_of(seed=seed).reference().module.fc.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_target_must_return_a_module():
    with pytest.raises(WeightsmithError, match=r"returned a dict, not a torch\.nn\.Module"):
        session_of(target="builtins.dict")


def test_a_model_without_memory_is_explained():
    with pytest.raises(WeightsmithError, match="meta device"):
        session_of(nn.Linear(3, 3).state_dict(), target=f"{__name__}.on_meta")


def test_a_seeded_call_leaves_the_callers_streams_alone():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    seed_everything(1)
    expected = draw(), draw()
    seed_everything(1)
    with seeded(1):
        assert (draw(), draw()) == expected
    assert draw() == expected[0]


def test_weights_are_a_copy_with_the_ties():
    session = session_of()
    weights = session.weights()
    session.reference().module.bn.running_mean += 1
    assert not weights["bn.running_mean"].array().any()
    assert weights["fc.weight"] is weights["head.weight"]


def test_a_model_with_other_weights_leaves_the_reference_as_it_is():
    session = session_of()
    before = snapshot(session)
    other = session.with_weights(from_state_dict(other_state()))
    assert_holds(other, other_state())
    assert_holds(session.reference(), before)
    assert session.is_pristine()


def test_dropped_floating_tensors_become_nan():
    state = other_state()
    del state["fc.bias"]
    session = session_of(state, load=Load(allow_missing=("fc.bias",)))
    for name in ("bn.bias", "bn.num_batches_tracked", "head.weight"):
        del state[name]
    with session.with_weights(from_state_dict(state)) as model:
        found = {name for name, tensor in model.module.named_parameters() if tensor.isnan().any()}
    # The source never had fc.bias, and head.weight is still there as fc.weight.
    assert found == {"bn.bias"}
    assert not session.reference().module.bn.bias.isnan().any()


def test_an_artifact_may_hold_only_what_the_source_or_the_model_has():
    state = other_state() | {"ema.decay": torch.ones(1)}
    with session_of(state, load=Load(allow_unexpected=("ema.*",))).with_weights(from_state_dict(state)):
        pass
    with pytest.raises(CheckError, match=r"ema\.decay"), session_of().with_weights(from_state_dict(state)):
        pass


def test_what_a_call_writes_into_buffers_is_undone():
    session = session_of()
    before = snapshot(session)
    with session.reference().restoring():
        session.reference().module.train()(torch.randn(4, 3))
        session.reference().module.register_buffer("cache", torch.ones(1))
    assert_holds(session.reference(), before)
    assert not hasattr(session.reference().module, "cache")


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.fc.bias.add_(1),
        lambda module: setattr(module.fc, "bias", nn.Parameter(torch.ones(3))),
    ],
)
def test_a_model_that_changed_itself_is_not_pristine(change):
    session = session_of()
    with torch.no_grad():
        session.reference().module(torch.ones(2, 3))
        assert session.is_pristine()
        change(session.reference().module)
    with session.with_weights(from_state_dict(other_state())):
        pass
    assert not session.is_pristine()


def test_a_model_is_the_same_after_it_was_freed_and_stays_while_it_is_pinned():
    session = session_of(other_state())
    reference = session.reference()
    module = reference.module
    with reference.pinned():
        reference.unload()
        assert reference.module is module
    reference.unload()
    assert reference.module is not module
    assert_holds(reference, other_state())


def test_two_models_run_side_by_side_and_the_reference_is_always_the_source():
    session = session_of(inputs={"x": Input((2, 3))})
    source = ModelRunner(session, session.spec, Path())
    other = source.with_instance(session.with_weights(from_state_dict(other_state())))
    case = other.example()
    expected = other.reference(case)["output"]
    assert torch.equal(expected, source.run(case.inputs)["output"])
    assert not torch.equal(expected, other.run(case.inputs)["output"])
    assert other.remembered("who", lambda runner: runner.instance) is session.reference()


def test_a_hook_that_a_call_adds_once_is_undone_with_its_note():
    from weightsmith.models.saved_state import SavedState

    class Doubles(torch.nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "is_hooked"):
                self.is_hooked = True
                self[0].register_forward_hook(lambda module, inputs, output: 2 * output)
            return super().forward(x)

    model = Doubles(torch.nn.Identity())
    for _ in range(2):
        with SavedState(model).restoring():
            assert model(torch.ones(1)) == 2
