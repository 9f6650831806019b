"""The streaming example, and a folder of graphs on its way through every command."""

import json
import shutil

import onnxruntime
import pytest
import torch
import yaml

from examples.streaming import WIDTH, Detector, recordings
from tests.project import REPOSITORY
from tests.staging import Staged
from weightsmith.errors import CheckError
from weightsmith.inspection.diff import diff, render_diff
from weightsmith.inspection.inspect import inspect
from weightsmith.release.reproduce.comparison import rounding_only


@pytest.mark.slow
def test_the_streaming_example_hears_in_pieces_what_it_hears_at_once(project):
    project.copy_examples("streaming")
    run = project.doit("streaming")
    assert run.outcomes == {f"streaming:{name}": "built" for name in ("onnx", "pt2", "torchscript")}
    assert "warning" not in run.output
    model, folder = Detector(), project / "artifacts/streaming"
    model.load_state_dict(torch.load(project / "examples/streaming/detector.pt"))
    frames, start = recordings(3, 30)[0], (torch.zeros(1, 3, WIDTH),) * 2
    session = onnxruntime.InferenceSession(folder / "onnx.onnx")

    def in_onnxruntime(*inputs):
        feed = {name: x.numpy() for name, x in zip(("frames", "state.0", "state.1"), inputs, strict=True)}
        return map(torch.from_numpy, session.run(None, feed))

    for step in (
        in_onnxruntime,
        torch.export.load(folder / "pt2.pt2").module(),
        torch.jit.load(folder / "torchscript.torchscript"),
    ):
        state, heard = start, []
        for piece in frames.split([1, 12, 17], dim=1):
            probability, *state = step(piece, *state)
            heard.append(probability)
        torch.testing.assert_close(torch.cat(heard, dim=1), model(frames, start)[0])


class Forgetful(Detector):
    def forward(self, frames, state):
        return super().forward(frames, (state[0] * 0, state[1] * 0))


@pytest.mark.parametrize("name", ["onnx", "pt2", "torchscript"])
def test_a_file_that_ignores_its_state_is_refused(tmp_path, name):
    recipe = yaml.safe_load((REPOSITORY / "recipes/streaming.yaml").read_text())
    del recipe["defaults"]
    recipe["source"]["path"] = str(REPOSITORY / recipe["source"]["path"])
    recipe["artifacts"] = {"it": {"format": name} | ({"exporter": "torchscript"} if name == "onnx" else {})}
    artifact = Staged(tmp_path / "right", recipe)
    wrong = Staged(tmp_path / "wrong", recipe | {"model": {"_target_": f"{__name__}.Forgetful"}})
    shutil.copy(wrong.path, artifact.path)
    with pytest.raises(CheckError, match="may ignore the state"):
        artifact.check(alone=True)


GRAPHS = {
    "source": "model",
    "model": {
        "_target_": "torch.nn.Sequential",
        "_args_": [{"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 4}] * 2,
    },
    "graphs": {
        name: {"call": str(index), "inputs": {"x": {"shape": ["batch", 4], "range": [0, 1]}}}
        for index, name in enumerate(["first", "second"])
    },
}


@pytest.mark.slow
def test_a_folder_of_graphs_is_cached_reported_released_and_reproduced(project):
    project.recipe("net", GRAPHS | {"artifacts": {"parts": {"format": "torchscript", "dtype": "float16"}}})
    project.doit()
    built = project.artifacts()
    assert list(built) == [
        "net/parts/first.torchscript",
        "net/parts/second.torchscript",
        "net/parts.manifest.json",
    ]
    (project / "artifacts/net/parts/first.torchscript").unlink()
    assert project.doit("net", "report", "release", "release.version=1").outcomes["net:parts"] == "restored"
    assert built.items() <= project.artifacts().items()
    report = (project / "artifacts/report.html").read_text()
    assert all(words in report for words in ("first + second", "traced", "Cast error"))
    project.weightsmith("verify", "releases/1")
    assert "identical" in project.weightsmith("reproduce", "releases/1").output


@pytest.mark.parametrize("name", ["onnx", "torchscript", "tkdnn"])
def test_inspect_and_diff_take_a_folder_of_graphs(tmp_path, name):
    options = {"format": name} | ({"exporter": "torchscript"} if name == "onnx" else {})
    first, other = (
        Staged(tmp_path / str(seed), GRAPHS | {"seed": seed, "artifacts": {"it": options}}).path
        for seed in (0, 1)
    )
    graphs = inspect(first)["graphs"]
    assert {file.partition(".")[0]: each["kind"] for file, each in graphs.items()} == {
        "first": name,
        "second": name,
    }
    copy = shutil.copytree(first, tmp_path / "copy")
    assert diff(first, copy)["equal"]
    assert render_diff(json.loads(json.dumps(diff(first, other)))).endswith("\nDifferent.")
    for folder in first, copy:
        (folder / "config.json").write_text(json.dumps(folder.name))
    assert render_diff(diff(first, copy)).endswith("\nDifferent.")
    assert diff(first, copy)["changed"] == ["config.json"]
    shutil.copy(first / "config.json", copy)
    shutil.move(copy / min(graphs), tmp_path / "away")
    report = diff(first, copy)
    assert not report["equal"]
    assert report["only_in_a"][0].startswith("first")


def test_rounding_is_told_from_a_difference_in_each_graph(tmp_path):
    artifact = Staged(tmp_path, GRAPHS | {"artifacts": {"it": {"format": "tkdnn"}}})
    manifest = {"format": "tkdnn", "options": {"file": "it"}, "details": artifact.details}
    rebuilt, dump = shutil.copytree(artifact.folder, tmp_path / "rebuilt"), "it/second/debug/input.bin"
    values = torch.frombuffer(bytearray((rebuilt / dump).read_bytes()), dtype=torch.float32)
    for factor, is_rounding in (1 + 1e-6, True), (1.1, False):
        (values * factor).numpy().tofile(rebuilt / dump)
        assert bool(rounding_only(manifest, [dump], artifact.folder, rebuilt)) == is_rounding
