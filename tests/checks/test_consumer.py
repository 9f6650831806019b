"""A weights file is checked as its consumer will have it: in a new model, with nothing of the source."""

import pytest
import torch

from tests.checks import models
from tests.checks.models import staged
from weightsmith.errors import CheckError

SAVED = {"source": {"path": "net.pt"}}


def saved(root, model):
    torch.save(model.state_dict(), root / "net.pt")
    return SAVED


def test_what_eval_caches_is_made_from_the_artifacts_weights(tmp_path):
    with pytest.raises(CheckError, match="needs one that keep or drop removes"):
        staged(tmp_path, "CachesOnEval", {"drop": ["table"]}).check()
    pruned = {"prune": {"sparsity": 0.75, "only": ["table"]}, "check": {"tolerance": 1e-3}}
    with pytest.raises(CheckError, match="relative L2 error"):
        staged(tmp_path, "CachesOnEval", pruned).check()


@pytest.mark.parametrize("from_file", [True, False])
def test_what_eval_merges_is_merged_once(tmp_path, from_file):
    keys = saved(tmp_path, models.MergesOnEval()) if from_file else {}
    artifact = staged(tmp_path, "MergesOnEval", **keys)
    assert artifact.check()["outputs"]["error"] == 0
    consumer, x = models.MergesOnEval(), torch.ones(1, 8)
    consumer.load_state_dict(torch.load(artifact.path))
    assert torch.equal(consumer.eval()(x), artifact.materials.model().run({"x": x})["output"])


def test_extra_state_that_a_format_cannot_hold_does_not_linger(tmp_path):
    trained = models.Scaled()
    trained.scale = 0.25
    assert staged(tmp_path, "Scaled", **saved(tmp_path, trained)).check()["outputs"]["error"] == 0
    accepted = {"format": "safetensors", "check": {"accept": ["state-left-out"]}}
    with pytest.raises(CheckError, match="relative L2 error of 3"):
        staged(tmp_path, "Scaled", accepted, **SAVED).check()


@pytest.mark.parametrize("name", ["order", "gate", "frequency"])
def test_a_dropped_buffer_of_any_type_is_spoiled_unless_it_may_be_missing(tmp_path, name):
    keys = saved(tmp_path, models.Buffered())
    with pytest.raises(CheckError, match=r"name it in load\.allow_missing"):
        staged(tmp_path, "Buffered", {"drop": [name]}, **keys).check()
    allowed = staged(tmp_path, "Buffered", {"drop": [name]}, load={"allow_missing": [name]}, **keys)
    assert allowed.check()["outputs"]["error"] == 0


def test_a_buffer_that_may_be_missing_has_the_constructors_value(tmp_path):
    trained = models.Buffered()
    trained.order = trained.order.flip(0)
    keys = saved(tmp_path, trained) | {"load": {"allow_missing": ["order"]}}
    with pytest.raises(CheckError, match="relative L2 error"):
        staged(tmp_path, "Buffered", {"drop": ["order"]}, **keys).check()


def test_a_buffer_that_no_output_needs_may_go(tmp_path):
    assert staged(tmp_path, "Buffered", {"drop": ["steps"]}).check()["outputs"]["error"] == 0


def test_a_factory_that_keeps_its_model_does_not_hide_damage(tmp_path):
    artifact = staged(tmp_path, "cached_factory", {"dtype": "bfloat16"})
    before = models.cached_factory().weight.clone()
    assert artifact.check()["outputs"]["error"] > 1e-4
    assert torch.equal(models.cached_factory().weight, before)
