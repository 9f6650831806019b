"""Each runtime through its real toolchain. Exports are slow, so one file serves several tests."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.environments.runtimes import consumers, nets
from tests.kinds import tiny
from tests.release.cards import run_staged, staged_blocks
from tests.staging import Staged
from weightsmith.cli.main import main
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.schema.job import OtherPython
from weightsmith.toolchains.toolchain import Toolchain

RUNTIMES = ["openvino", "executorch", "ncnn", "litert"]
PYTHONS = dict.fromkeys(RUNTIMES, sys.executable) | {"litert": os.environ["TOOLCHAIN_PYTHON"]}
IMAGE = {"image": {"shape": ["batch", 3, 8, 8]}}
ANY_SIZE = {"inputs": {"image": {"shape": [1, 3, "h", "w"]}}, "dims": {"h": 8, "w": 8}}
STATE = {"shape": [1, "batch", 6]}
STREAM = {
    "inputs": {
        "ids": {"shape": ["batch", 4], "dtype": "int64", "range": [0, 9]},
        "state": {"tuple": [STATE, STATE]},
        "gain": {"value": 2.0},
    },
    "dims": {"batch": 2},
    "outputs": {
        "steps": {"at": 0},
        "h": {"at": "1/0", "feeds": "state.0"},
        "c": {"at": "1/1", "feeds": "state.1"},
    },
}
PASSING = {
    "inputs": {name: {"shape": [1, 4]} for name in ("signal", "spare", "memory")},
    "outputs": ["first", "again", "later"],
}


def stage(root, name, model="Classifier", signature=None, **keys):
    recipe = {"source": "model", "model": {"_target_": f"{nets.__name__}.{model}"}}
    recipe |= signature or {"inputs": IMAGE, "outputs": ["logits"]}
    recipe["artifacts"] = {"net": {"format": name, **keys}}
    return Staged(root, recipe, toolchain=OtherPython(PYTHONS[name], {}) if name == "litert" else None)


def weights_file(staged):
    return staged.path / "model.bin" if staged.path.is_dir() else staged.path


def inspected(path, capsys):
    capsys.readouterr()
    assert main(["inspect", str(path)]) == 0
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", RUNTIMES)
def test_a_signature_with_state_and_then_wrong_files(tmp_path, name, capsys):
    staged = stage(tmp_path, name, "Stream", STREAM)
    outputs = staged.check(alone=True)["outputs"]
    assert outputs["error"] < 1e-5
    assert len(outputs["dims"]) == (2 if name in ("openvino", "executorch") else 1)

    inputs = staged.materials.model().example().inputs
    tools = Toolchain(PYTHONS[name])
    found = tools.call(getattr(consumers, name), path=staged.path, inputs=inputs, details=staged.details)
    with torch.no_grad():
        steps, (h, c) = staged.materials.model().module(
            inputs["ids"], (inputs["state.0"], inputs["state.1"]), 2.0
        )
    for key, expected in {"steps": steps, "h": h, "c": c}.items():
        np.testing.assert_allclose(found[key], expected, atol=1e-5)
    (snippet,) = staged_blocks(staged)
    loaded = {
        "openvino": "model.input('ids')",
        "executorch": "'forward' in program.method_names",
        "ncnn": "'ids' in net.input_names()",
        "litert": "'ids' in run.get_input_details()",
    }
    code = f"{snippet}\nassert {loaded[name]}"
    subprocess.run([PYTHONS[name], "-c", code], cwd=staged.folder.parent, check=True)
    shown = inspected(staged.path, capsys)
    assert all(word in shown for word in ("ids", "state.1", "steps")), shown

    # The weights are there in float32, and one of them is changed.
    file, table = weights_file(staged), staged.materials.model().module.words.weight.detach().numpy()
    content = file.read_bytes()
    assert table.tobytes() in content
    file.write_bytes(content.replace(table.tobytes(), (table * 1.01).tobytes()))
    with pytest.raises(CheckError, match="tolerance"):
        staged.check()
    file.write_bytes(content[:300])
    with pytest.raises(WeightsmithError, match=r"can't load it|was killed"):
        staged.check()


@pytest.mark.parametrize("name", RUNTIMES)
def test_float16(tmp_path, name):
    staged = stage(tmp_path, name, dtype="float16")
    assert 1e-5 < staged.check()["outputs"]["error"] < 5e-3
    head = staged.materials.model().module.head.weight.detach().numpy()
    content = weights_file(staged).read_bytes()
    assert head.astype("f2").tobytes() in content and head.tobytes() not in content


@pytest.mark.parametrize("name", ["ncnn", "executorch"])
def test_an_overflow_fails_where_the_runtime_computes_in_float16(tmp_path, name):
    with pytest.raises(CheckError, match=r"NaN|infinit"):
        stage(tmp_path, name, "Loud", dtype="float16").check()


def test_ncnn_rounds_state_and_leaves_integers_alone(tmp_path):
    assert (
        1e-5 < stage(tmp_path, "ncnn", "Stream", STREAM, dtype="float16").check()["outputs"]["error"] < 5e-3
    )


def assert_names_are_kept(staged, name):
    staged.check()
    inputs = staged.materials.model().example().inputs
    tools = Toolchain(PYTHONS[name])
    found = tools.call(getattr(consumers, name), path=staged.path, inputs=inputs, details=staged.details)
    expected = staged.materials.model().run(inputs)
    assert set(found) >= set(expected)
    for key, tensor in expected.items():
        np.testing.assert_allclose(found[key], tensor, atol=1e-5)


@pytest.mark.parametrize("name", RUNTIMES)
def test_names_are_kept_and_a_lost_or_swapped_one_fails(tmp_path, name, capsys):
    staged = stage(tmp_path, name, "Passing", PASSING)
    assert_names_are_kept(staged, name)
    shown = inspected(staged.path, capsys)
    assert all(word in shown for word in (*PASSING["inputs"], *PASSING["outputs"])), shown

    file = staged.path / {"openvino": "model.xml", "ncnn": "model.param"}.get(name, "")
    content = file.read_bytes()
    for lost in (b"signal", b"spare", b"again"):
        file.write_bytes(content.replace(lost, lost.upper()))
        with pytest.raises(CheckError, match=lost.decode()):
            staged.check()
    for one, other in [(b"signal", b"memory"), (b"again", b"later")]:
        file.write_bytes(other.join(part.replace(other, one) for part in content.split(one)))
        with pytest.raises(CheckError, match="tolerance"):
            staged.check()


def test_openvino_keeps_the_names_of_an_onnx_file(tmp_path):
    recipe = {"source": "model", "model": {"_target_": f"{nets.__name__}.Passing"}} | PASSING
    recipe["artifacts"] = {"onnx": {"format": "onnx"}, "intel": {"format": "openvino", "from": "onnx"}}
    assert_names_are_kept(Staged(tmp_path, recipe, "intel"), "openvino")


@pytest.mark.parametrize("name", RUNTIMES)
def test_an_unsupported_operator_is_named_with_its_module(tmp_path, name):
    with pytest.raises(
        WeightsmithError, match=rf"{name} doesn't support \S*bessel_j0\S*, used by 'last' \(Special\)"
    ):
        stage(tmp_path, name, "Odd")


@pytest.mark.parametrize("name", ["openvino", "ncnn"])
def test_a_frozen_branch_is_caught(tmp_path, name):
    with pytest.raises(CheckError, match=r"nets\.py"):
        stage(tmp_path, name, "Branching").check()


@pytest.mark.parametrize(("name", "suffix"), [("openvino", ".xml"), ("ncnn", ".param")])
def test_graphs_are_pairs_of_files(tmp_path, name, suffix, capsys):
    graphs = {"whole": {"inputs": IMAGE}, "body": {"call": "embed", "inputs": IMAGE, "outputs": ["vector"]}}
    staged = stage(tmp_path, name, signature={"graphs": graphs})
    assert list(staged.check()["graphs"]) == ["whole", "body"]
    assert {*os.listdir(staged.path)} == {graph + end for graph in graphs for end in (suffix, ".bin")}
    assert "vector" in inspected(staged.path, capsys)
    loaded = run_staged(staged)
    assert "vector" in (
        loaded["body_net"].output_names() if name == "ncnn" else loaded["body_model"].output().names
    )
    assert "vector" in inspected(staged.path / f"body{suffix}", capsys)
    assert main(["diff", str(staged.path / f"body{suffix}"), str(staged.path / f"whole{suffix}")]) == 1
    (staged.path / "body.bin").unlink()
    assert main(["inspect", str(staged.path)]) == 2


def test_openvino_keeps_the_axes_that_are_not_dynamic(tmp_path):
    import openvino

    signature = {"inputs": {"image": {"shape": ["batch", 3, "height", 8]}}, "dims": {"height": 8}}
    staged = stage(tmp_path, "openvino", signature=signature, dynamic=["height"])
    assert (
        str(openvino.Core().read_model(staged.path / "model.xml").input("image").partial_shape) == "[1,3,?,8]"
    )


@pytest.mark.parametrize("model", ["Centred", "Pooled"])
def test_openvino_is_right_at_odd_sizes(tmp_path, model):
    signature = {"inputs": {"image": {"shape": [1, 3, "height", 8]}}, "dims": {"height": [8, 5, 13, 16]}}
    assert stage(tmp_path, "openvino", model, signature).check()["outputs"]["error"] < 1e-5


def test_openvino_from_onnx_in_int8(tmp_path, capsys):
    np.save(tmp_path / "images.npy", np.random.RandomState(0).randn(16, 3, 8, 8).astype("f4"))
    check = {"tolerance": 0.05}
    recipe = {
        "source": "model",
        "model": {"_target_": f"{nets.__name__}.Classifier"},
        "inputs": {"image": IMAGE["image"] | {"data": "images.npy"}},
        "artifacts": {
            "int8": {"format": "onnx", "quantize": "static", "output_names": ["scores"], "check": check},
            "intel": {"format": "openvino", "from": "int8", "check": check},
        },
    }
    staged = Staged(tmp_path, recipe, "intel")
    assert 1e-4 < staged.check()["outputs"]["error"] < 0.05
    shown = inspected(staged.path, capsys)
    assert all(words in shown for words in ("image: float32 [?, 3, 8, 8]", "scores", "FakeQuantize")), shown
    assert str(tmp_path) not in (staged.path / "model.xml").read_text()


@pytest.mark.parametrize(
    ("name", "shape", "refused"), [("traced", "2..6", (1, 7)), ("converted", "2..4", (1, 5))]
)
def test_openvino_has_the_declared_range_as_bounds(tmp_path, capsys, name, shape, refused):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{nets.__name__}.Classifier"},
        "inputs": IMAGE,
        "dims": {"batch": {"size": 2, "min": 2, "max": 6}},
        "artifacts": {
            "traced": {"format": "openvino"},
            "onnx": {"format": "onnx", "input_names": ["pixels"]},
            "converted": {"format": "openvino", "from": "onnx", "dims": {"batch": {"size": 2, "max": 4}}},
        },
    }
    staged = Staged(tmp_path, recipe, name)
    staged.check()
    assert f"float32 [{shape}, 3, 8, 8]" in inspected(staged.path, capsys)
    with staged.format.runner(staged.materials, staged.path, staged.details) as run:
        for batch in refused:
            with pytest.raises(WeightsmithError):
                run({"image": torch.ones(batch, 3, 8, 8)})


def test_executorch_takes_sizes_up_to_the_largest_listed(tmp_path, capsys):
    staged = stage(tmp_path, "executorch", backend="portable", dims={"batch": [1, 5]})
    assert staged.details["bounds"] == {"batch": 5}
    shown = inspected(staged.path, capsys)
    assert (
        "image: float32 up to [5, 3, 8, 8]" in shown and "aten::convolution" in shown and "Xnn" not in shown
    )
    with staged.format.runner(staged.materials, staged.path, staged.details) as run:
        assert run({"image": torch.ones(5, 3, 8, 8)})["logits"].shape == (5, 64)
        with pytest.raises(WeightsmithError, match=r"at most \[5, 3, 8, 8\]"):
            run({"image": torch.ones(6, 3, 8, 8)})


def test_executorch_takes_sizes_up_to_the_declared_max(tmp_path):
    staged = stage(tmp_path, "executorch", backend="portable", dims={"batch": {"size": 2, "max": 7}})
    assert staged.details["bounds"] == {"batch": 7}
    assert staged.check()["outputs"]["sizes"]["batch"]["tried"][1] == 7
    with staged.format.runner(staged.materials, staged.path, staged.details) as run:
        assert run({"image": torch.ones(7, 3, 8, 8)})["logits"].shape == (7, 64)
        with pytest.raises(WeightsmithError, match=r"at most \[7, 3, 8, 8\]"):
            run({"image": torch.ones(8, 3, 8, 8)})


def test_executorch_leaves_to_the_portable_kernels_only_what_xnnpack_fails_on(tmp_path, capsys):
    signature = {"inputs": {"sound": {"shape": ["batch", 4, "time"]}}, "dims": {"time": 8}}
    staged = stage(tmp_path, "executorch", "Audio", signature)
    assert staged.check()["outputs"]["error"] < 1e-5
    assert staged.details["portable_operators"] == ["unsqueeze_copy"]
    shown = inspected(staged.path, capsys)
    assert "XnnpackBackend" in shown and "aten::convolution" not in shown


def test_executorch_names_the_layer_whose_length_it_fixes(tmp_path):
    signature = {"inputs": {"steps": {"shape": ["batch", "time", 4]}}, "dims": {"time": [2, 3]}}
    with pytest.raises(CheckError, match=r"size of time .* 'memory' \(RNN\)\. Set `dynamic: \[batch\]`"):
        stage(tmp_path, "executorch", "Recurrent", signature, backend="portable")


@pytest.mark.parametrize("model", ["Resizing", "Gated"])
def test_ncnn_takes_any_size(tmp_path, model):
    staged = stage(tmp_path, "ncnn", model, ANY_SIZE, dynamic=["h", "w"])
    assert set(staged.check(alone=True)["outputs"]["sizes"]) == {"h", "w"}
    assert staged.details["outputs"][0]["shape"] == [1, 4, "?", "?"]
    inputs = {"image": torch.randn(1, 3, 37, 22)}
    found = Toolchain().call(consumers.ncnn, path=staged.path, inputs=inputs, details=staged.details)
    np.testing.assert_allclose(found["output"], staged.materials.model().run(inputs)["output"], atol=1e-5)


def ending_in(root, last, signature=None, **keys):
    recipe = {"source": "model", "model": {"_target_": f"{nets.__name__}.after_convolution", "last": last}}
    return Staged(root, recipe | (signature or ANY_SIZE) | {"artifacts": {"net": {"format": "ncnn", **keys}}})


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("ByArea", r"can't compute with a size.* in '1' \(ByArea\)\. Make the axis static"),
        ("Padded", r"F\.pad, used by '1' \(Padded\)\. .*multiple_of: 8"),
        ("Counting", r"nets\.py:\d+ .*int\(image.* Make the axis static"),
        ("Scaling", r"'1' \(Scaling\) .*scale_factor=0\.7.* 90 to 63, and torch to 62.*max: 89"),
        ("RoundingUp", r"ceil_mode .* '1' \(RoundingUp\)\. .*min: \d"),
    ],
)
def test_ncnn_refuses_a_frozen_size_with_its_cause(tmp_path, last, message):
    with pytest.raises(CheckError, match=message):
        ending_in(tmp_path, last, dynamic=True)


@pytest.mark.slow
def test_the_remedies_for_a_scale_factor_work(tmp_path):
    dims = {dim: {"size": 8, "max": 89} for dim in "hw"}
    ending_in(tmp_path / "range", "Scaling", ANY_SIZE | {"dims": dims}, dynamic=True).check()
    ending_in(tmp_path / "size", "ScalingByIntegers", dynamic=True).check()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ncnn", r"torch\.fft\.rfft, used by '1' \(Spectral\)"),
        pytest.param(
            "executorch",
            r"on complex tensors, which are made in '1' \(Spectral\)\. Compute",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_module_with_a_fourier_transform_is_named(tmp_path, name, message):
    with pytest.raises(CheckError, match=message):
        ending_in(tmp_path, "Spectral", format=name)


def test_ncnn_names_the_module_with_too_many_axes(tmp_path):
    with pytest.raises(CheckError, match=r"at most 4 axes, and '1' \(Windows\)"):
        ending_in(tmp_path, "Windows")


def test_the_remedies_for_a_frozen_size_work(tmp_path):
    fixed = ending_in(tmp_path / "fixed", "Padded")
    assert "sizes" not in fixed.check()["outputs"]
    assert fixed.format.summary(fixed.details) == "only for h=8 w=8"
    dims = {dim: {"size": 8, "multiple_of": 8} for dim in "hw"}
    ending_in(tmp_path / "steps", "Padded", ANY_SIZE | {"dims": dims}, dynamic=True).check()


def test_ncnn_refuses_a_name_that_it_cannot_keep(tmp_path):
    with pytest.raises(WeightsmithError, match="can't keep the name 'class scores'"):
        stage(tmp_path, "ncnn", outputs=["class scores"])


def test_a_kind_gives_the_signature_and_the_side_files(tmp_path):
    tiny.save(tmp_path / "hf", "BertForSequenceClassification", tiny.tokenizer())
    staged = tiny.staged(tmp_path, {"format": "openvino"})
    assert staged.check()["outputs"]["error"] < 1e-4
    assert {"model.xml", "model.bin", "config.json", "tokenizer.json"} <= {*os.listdir(staged.path)}


def test_litert_torch_has_the_private_name_that_names_the_inputs():
    code = "from litert_torch._convert.signature import Signature; Signature.flat_arg_names"
    done = subprocess.run([os.environ["TOOLCHAIN_PYTHON"], "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
