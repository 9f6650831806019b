"""The repository's own plain build, as the README shows it."""

import numpy as np
import onnxruntime
import pytest
import torch
from blake3 import blake3

import weightsmith
from examples.digits import DigitsNet, accuracy
from tests.project import Project

NAMES = ["stripped", "half", "sparse", "onnx", "bins", "tkdnn", "int8"]


def test_a_plain_build_makes_working_artifacts_and_then_has_nothing_to_do(project):
    project.copy_examples("digits", "resnet18")
    run = project.doit()
    assert run.outcomes == {f"digits:{name}": "built" for name in NAMES}
    assert "\x1b" not in run.output and "Warning" not in run.output
    assert len(run.output.splitlines()) == len(NAMES) + 1

    folder = project / "artifacts/digits"
    for name in NAMES:
        manifest = project.manifest(f"digits:{name}")
        assert (
            manifest["schema_version"] == 1 and manifest["checks"]["outputs"] and manifest["tensors_digest"]
        )
        assert all(
            blake3((folder / f["path"]).read_bytes()).hexdigest() == f["blake3"] for f in manifest["files"]
        )
    assert not [name for name, content in project.artifacts().items() if bytes(project.root) in content]

    for state in (torch.load(folder / "half.pt"), weightsmith.load(folder / "sparse.sparse.safetensors")):
        model = DigitsNet().eval()
        model.load_state_dict(state)
        assert accuracy(model) > 0.96
    for name in ("onnx", "int8"):
        session = onnxruntime.InferenceSession(folder / f"{name}.onnx")
        assert (
            accuracy(lambda x, s=session: torch.from_numpy(s.run(None, {"image": np.asarray(x)})[0])) > 0.98
        )

    again = project.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in again.output.splitlines()}
    assert "weightsmith.tasks" in imported and "7 up to date" in again.output
    assert not imported & {"torch", "onnx", "numpy", "hydra", "omegaconf", "yaml", "rich"}

    other = Project(project.root.with_name("else where"))
    other.copy_examples("digits")
    other.doit("-n", "2", env={"PYTHONHASHSEED": "7"})
    assert other.artifacts() == project.artifacts()


@pytest.mark.parametrize(
    ("command", "shown"),
    [("list --all", "h.pth"), ("info digits:half", "h.pth"), ("clean --dry-run", "remove its files")],
)
def test_overrides_work_under_doits_other_commands(project, command, shown):
    project.copy_examples("digits", "resnet18")
    output = project.doit(*command.split(), "digits.artifacts.half.file=h.pth", ok=None).output
    assert "digits:half" in output and "Traceback" not in output
    assert shown in output
    assert (
        "Did you mean 'file'"
        in project.doit(*command.split(), "digits.artifacts.half.fiel=x", ok=False).output
    )
