import numpy as np
import onnx
import pytest
import torch

from tests.formats.onnx import models
from tests.formats.onnx.models import IMAGE, TOKENS, VECTOR, Classifier, arrays, built, ports, session, stage
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.onnx import files

SEVERAL = {**TOKENS, "ignored": {"shape": [2]}, **VECTOR}


@pytest.mark.parametrize("opset", [11, 13, 17, None, 20, 21])
def test_the_opset_is_the_one_asked_for_and_old_runtimes_can_read_the_file(tmp_path, opset):
    staged = built(tmp_path, Classifier, IMAGE, {"opset": opset})
    model = onnx.load(staged.path)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset or 18)]
    assert model.ir_version <= 10
    assert staged.details["exporter"] == ("dynamo" if opset == 21 else "torchscript")
    assert [file.name for file in staged.folder.iterdir()] == ["it.onnx"]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_checkpoint_runs_as_the_model_does_in_eval_mode(tmp_path, exporter):
    model = Classifier()
    torch.save(model.state_dict(), tmp_path / "last.pt")
    staged = built(tmp_path, Classifier, IMAGE, {"exporter": exporter}, source={"path": "last.pt"})
    image = torch.randn(5, 3, 8, 8)
    (logits,) = session(staged).run(None, {"image": image.numpy()})
    np.testing.assert_allclose(logits, model.eval()(image).detach(), atol=1e-5)
    assert {"body.0.weight", "body.3.bias", "head.weight"} <= arrays(staged).keys()
    assert b"weightsmith_" not in staged.path.read_bytes()
    assert staged.results["outputs"]["dims"] == [{"batch": 1}, {"batch": 2}]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_keywords_integers_unused_inputs_and_a_dict_of_outputs(tmp_path, exporter):
    running = session(built(tmp_path, models.Several, SEVERAL, {"exporter": exporter}, dims={"length": 3}))
    assert list(ports(running.get_inputs()).items()) == [
        ("ids", ["batch", "length"]),
        ("ignored", [2]),
        ("x", ["batch", 4]),
    ]
    assert ports(running.get_outputs()) == {
        "hidden": ["batch", "length", 4],
        "best": ["batch", "length"],
        "again": ["batch", "length", 4],
        "same": ["batch", 4],
    }
    assert running.get_outputs()[1].type == "tensor(int64)"


def test_dynamic_names_the_axes_that_stay_free(tmp_path):
    keys = {"dims": {"length": 3}, "outputs": {"best": {"shape": ["batch", "length"]}}}
    running = session(built(tmp_path, models.Several, SEVERAL, {"dynamic": ["length"]}, **keys))
    assert ports(running.get_inputs())["ids"] == [1, "length"]
    assert ports(running.get_outputs()) == {"best": [1, "length"]}


def test_an_axis_sized_by_values_stays_free(tmp_path):
    staged = built(tmp_path, models.Finds, VECTOR, {"dynamic": False}, dims={"batch": 8})
    assert ports(session(staged).get_outputs()) == {"output": ["output_0"]}


def test_names_may_be_those_of_the_models_own_tensors(tmp_path):
    staged = built(tmp_path, Classifier, IMAGE, {"input_names": ["head.bias"], "output_names": ["模型 0"]})
    running = session(staged)
    assert [*ports(running.get_inputs()), *ports(running.get_outputs())] == ["head.bias", "模型 0"]


def test_a_wrong_declared_shape_is_refused(tmp_path):
    with pytest.raises(WeightsmithError, match=r"outputs.logits.shape is \['batch', 7\].*\[1, 5\]"):
        stage(tmp_path, Classifier, IMAGE, outputs={"logits": {"shape": ["batch", 7]}})


def test_a_baked_in_batch_size_is_caught_and_is_fine_when_static(tmp_path):
    with pytest.raises(CheckError, match="at batch=2 has a relative L2 error of 1"):
        built(tmp_path, models.BakesBatch, VECTOR, {"exporter": "torchscript"})
    with pytest.raises(CheckError, match="at batch="):
        built(tmp_path, models.BranchesOnBatch, VECTOR)
    assert built(tmp_path, models.BakesBatch, VECTOR, {"dynamic": False}).details["exporter"] == "torchscript"


def test_a_baked_in_ratio_of_two_sizes_is_caught(tmp_path):
    inputs = {"image": {"shape": [1, 3, "height", "width"]}}
    with pytest.raises(
        CheckError, match=r"frozen-size: .* at height=\d+, width=\d+ .*has a relative L2 error"
    ):
        built(
            tmp_path, models.BakesAspect, inputs, {"exporter": "torchscript"}, dims={"height": 4, "width": 4}
        )


def test_an_attention_mask_needs_no_range(tmp_path):
    inputs = VECTOR | {"attention_mask": {"shape": ["batch", 4], "dtype": "int64"}}
    staged = built(tmp_path, models.Attends, inputs, dims={"batch": 8})
    assert staged.results["outputs"]["error"] < 1e-6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_model_made_in_half_precision_is_told_the_remedy(tmp_path, dtype):
    options = {"exporter": "torchscript", "check": {"tolerance": 1e-9}}
    with pytest.raises(CheckError, match=f"The model itself is in {dtype}: make it in float32"):
        built(tmp_path, models.linear, TOKENS, options, arguments={"dtype": dtype}, dims={"length": 8})


def test_a_metric_is_not_batched_along_an_axis_that_the_model_mixes(tmp_path):
    options = {
        "dynamic": False,
        "check": {"metric": {"_target_": f"{models.__name__}.total", "max_drop": 99}},
    }
    with pytest.raises(CheckError, match=r"first axis of 'x' is fixed at 2.*Give it 2 at a time"):
        built(tmp_path, models.Accumulates, VECTOR, options, dims={"batch": 2})


def test_a_loose_check_does_not_hide_a_wrong_export_of_a_lossy_artifact(tmp_path):
    options = {"quantize": "dynamic", "exporter": "torchscript", "check": {"top1": 0.5}}
    with pytest.raises(CheckError, match=r"(?s)no right export.*batch=[1-9].*With `exporter: dynamo`"):
        stage(tmp_path, models.BakesBatch, VECTOR, options)


@pytest.mark.parametrize("model", [models.BranchesOnValues, models.ThroughNumPy])
def test_values_frozen_by_the_trace_are_caught(tmp_path, model):
    with pytest.raises(CheckError, match="relative L2 error"):
        built(tmp_path, model, VECTOR, {"dynamic": False, "exporter": "torchscript"})


def test_conv_and_softmax_at_opset_11_through_dynamo_is_caught(tmp_path):
    options = {"opset": 11, "dynamic": False}
    with pytest.raises(CheckError, match=r"relative L2 error of 0\.\d+.*module 'softmax' \(Softmax\)"):
        built(tmp_path, models.ConvSoftmax, IMAGE, options | {"exporter": "dynamo"})
    assert built(tmp_path, models.ConvSoftmax, IMAGE, options).results["outputs"]["error"] < 1e-6


def test_dynamo_staying_at_its_own_opset_is_caught(tmp_path):
    with pytest.raises(CheckError, match="its opset is 18, not 11"):
        stage(tmp_path, Classifier, IMAGE, {"opset": 11, "exporter": "dynamo"})


@pytest.mark.parametrize(
    ("model", "why"), [(models.OnlyDynamo, "no valid export"), (models.WrongWhenTraced, "wrong outputs")]
)
def test_auto_falls_back_whatever_the_tolerance(tmp_path, model, why):
    staged = built(tmp_path, model, VECTOR, {"check": {"tolerance": 100}})
    assert (staged.details["exporter"], staged.details["rejected"]) == ("dynamo", {"torchscript": why})


def test_a_failed_export_shows_the_cause_in_a_few_lines(tmp_path):
    with pytest.raises(CheckError, match="aten::sinh") as caught:
        stage(tmp_path, models.OnlyDynamo, VECTOR, {"exporter": "torchscript"})
    assert len(str(caught.value).splitlines()) < 8


def test_an_output_that_changes_its_rank_is_refused(tmp_path):
    with pytest.raises(CheckError, match=r"\[4\], \[2, 4\].*squeeze"):
        stage(tmp_path, models.Squeezes, VECTOR, {"exporter": "torchscript"})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"opset": 99}, "none above"), ({"opset": 21, "exporter": "torchscript"}, "above 20")],
)
def test_an_opset_that_does_not_exist_is_refused(tmp_path, options, message):
    with pytest.raises(WeightsmithError, match=message):
        stage(tmp_path, Classifier, IMAGE, options)


def test_a_checkpoint_whose_keys_do_not_match_is_refused(tmp_path):
    torch.save(
        {f"net.{key}": value for key, value in Classifier().state_dict().items()}, tmp_path / "last.pt"
    )
    with pytest.raises(WeightsmithError, match=r"strip_prefix: net\."):
        stage(tmp_path, Classifier, IMAGE, source={"path": "last.pt"})


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch scripts no models")
@pytest.mark.parametrize("model", [models.scripted, models.partly_scripted])
def test_a_scripted_model_is_exported_the_same_each_time(tmp_path, model):
    first, second = (built(tmp_path / name, model, VECTOR) for name in "ab")
    assert first.results["outputs"]["error"] < 1e-6
    assert first.path.read_bytes() == second.path.read_bytes()


def test_torchs_own_transformer_takes_any_length_also_in_float16(tmp_path):
    inputs = {"x": {"shape": ["batch", "length", 4]}}
    staged = built(tmp_path, models.transformer, inputs, {"dtype": "float16"}, dims={"length": 3})
    assert session(staged).run(None, {"x": np.ones((3, 7, 4), np.float32)})[0].shape == (3, 7, 4)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.slow
def test_subgraphs_hold_no_local_path(tmp_path, dtype):
    if torch.__version__ < "2.13":
        pytest.importorskip("setuptools", reason="torch.cond imports it there")
    staged = built(tmp_path, models.Conditional, VECTOR, {"exporter": "dynamo", "dtype": dtype})
    assert "If" in {node.op_type for node in onnx.load(staged.path).graph.node}
    assert b".py" not in staged.path.read_bytes()


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_tied_embedding_is_stored_once(tmp_path, exporter):
    staged = built(tmp_path, models.Tied, TOKENS, {"exporter": exporter}, dims={"length": 3})
    assert [array.size for array in arrays(staged).values()].count(64 * 32) == 1


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_without_folding_batch_norm_stays(tmp_path, exporter):
    staged = built(tmp_path, Classifier, IMAGE, {"fold_constants": False, "exporter": exporter})
    assert "BatchNormalization" in {node.op_type for node in onnx.load(staged.path).graph.node}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_bytes_do_not_depend_on_what_the_model_ran_before(tmp_path, exporter):
    staged = built(tmp_path, models.CachesGrid, VECTOR, {"exporter": exporter})
    staged.materials.model().run({"x": torch.ones(1, 4)})
    staged.format.write(staged.materials, tmp_path / "it.onnx")
    assert (tmp_path / "it.onnx").read_bytes() == staged.path.read_bytes()


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_pruned_weights_are_exported_and_the_model_keeps_its_own(tmp_path, exporter):
    options = {"prune": {"sparsity": 0.5, "scope": "layer"}, "exporter": exporter, "check": {"tolerance": 2}}
    staged = built(tmp_path, Classifier, IMAGE, options)
    assert (arrays(staged)["head.weight"] == 0).mean() == 0.5
    model = staged.materials.model()
    assert model.module.head.weight.all() and not model.module.training and model.session.is_pristine()


def test_dropping_is_fine_only_for_tensors_that_the_outputs_do_not_need(tmp_path):
    assert built(tmp_path, Classifier, IMAGE, {"drop": ["unused.*"]}).results["outputs"]["error"] < 1e-6
    with pytest.raises(WeightsmithError, match="needs one that keep or drop removes"):
        built(tmp_path, Classifier, IMAGE, {"drop": ["head.bias"]})


def test_from_a_weights_artifact_exports_its_weights(tmp_path):
    staged = built(tmp_path, Classifier, IMAGE, {"opset": 12}, base={"format": "torch", "dtype": "bfloat16"})
    weight = torch.tensor(arrays(staged)["head.weight"])
    assert torch.equal(weight, staged.materials.model().module.head.weight.bfloat16().float())
    assert staged.results["outputs"]["tolerance"] == 3e-2


@pytest.mark.parametrize(
    "variant",
    [{}, {"simplify": True}, {"dtype": "float16"}, {"quantize": "dynamic"}, {"quantize": "static"}],
    ids=str,
)
def test_a_model_too_large_for_one_file_gets_one_data_file(tmp_path, monkeypatch, variant):
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    inputs = {"image": {"shape": ["batch", 3, 8, 8], "range": [0, 1]}}
    artifacts = {"base": {}, "it": {"from": "base", "check": {"tolerance": 0.02}, **variant}}
    recipe = models.recipe(Classifier, inputs, artifacts)
    contents = []
    for _ in range(2):
        staged = Staged(tmp_path, recipe, "it")
        contents.append({file.name: file.read_bytes() for file in staged.folder.iterdir()})
    assert contents[0] == contents[1]
    assert sorted(contents[0]) == ["it.onnx", "it.onnx.data"]
    staged.check()
    data = staged.folder / "it.onnx.data"
    data.write_bytes(b"\x7f" * data.stat().st_size)
    with pytest.raises(CheckError):
        staged.check()


def test_a_model_that_fits_again_loses_its_data_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(files, "LARGEST_FILE", 1000)
        large = built(tmp_path, Classifier, IMAGE)
    files.save(files.load(large.path), tmp_path / "one" / "it.onnx")
    assert [file.name for file in (tmp_path / "one").iterdir()] == ["it.onnx"]
    onnx.checker.check_model(tmp_path / "one" / "it.onnx")
