"""The public names, the import paths that were released, and what a careless plugin is saved from."""

import pkgutil
import subprocess
import sys

import pytest
import torch

from weightsmith import plugin

# A plugin's module imports these at its top, which planning runs.
FOR_PLANNING = """
    ArtifactOptions CheckError Contents Details Format Loaded Port RuntimeFormat RuntimeOptions SIGNATURE_FILE
    Toolchain Uses Viewer WeightsFormat WeightsmithError doc read_signature write_signature zip_folder
    Batches FROM_KIND GraphSpec Input KindOptions ModelKind NoSignatureError Opened Output Recognized
    SIDE_FILES
"""
FOR_WORK = """
    CallSource DTYPES Graph Materials StreamTensor Weights call_source exported find_weights open_checkpoint
    SearchSpace
    traced
"""


def test_the_public_names():
    assert sorted(plugin.__all__) == sorted((FOR_PLANNING + FOR_WORK).split())
    assert all(getattr(plugin, name) is not None for name in plugin.__all__)
    assert not hasattr(plugin, "Job")


def test_planning_imports_neither_numpy_nor_torch():
    code = (
        f"from weightsmith.plugin import {', '.join(FOR_PLANNING.split())}; import sys; print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "weightsmith.formats.runtime.format" in modules.split()
    assert not {"numpy", "torch"} & set(modules.split())


@pytest.mark.parametrize(
    "path",
    [
        "weightsmith.build",
        "weightsmith.load",
        "weightsmith.tasks",
        "weightsmith.errors:WeightsmithError",
        "weightsmith.errors:CheckError",
        "weightsmith.formats.base:Format",
        "weightsmith.formats.base:Uses",
        "weightsmith.formats.weights_format:WeightsFormat",
        "weightsmith.schema.artifact:ArtifactOptions",
        "weightsmith.schema.base:doc",
        "weightsmith.checkpoints.find:find_weights",
        "weightsmith.checkpoints.open:open_checkpoint",
    ],
)
def test_what_the_first_release_documented_still_imports(path):
    found, name = pkgutil.resolve_name(path), path.partition(":")[2]
    assert found is getattr(plugin, name) if name else found is not None


PLUGINS = """
    from contextlib import contextmanager

    from weightsmith.plugin import Format


    class Raw(Format):
        suffix = ".raw"

        def write(self, materials, path):
            materials.weights()["weight"].array().tofile(path)
            return {}

        def check(self, materials, path, details):
            return {}


    class Blind(Raw):
        def write(self, materials, path):
            path.write_text("no weights")
            return {}


    class Casting(Raw):
        honours = frozenset({"dtype"})

        def write(self, materials, path):
            materials.weights()["weight"].array().astype(self.options.dtype or "float32").tofile(path)
            return {}


    class Running(Raw):
        sign = 1

        @contextmanager
        def runner(self, materials, path, details):
            import torch

            weight = self.sign * torch.from_file(str(path), size=8).reshape(2, 4)
            yield lambda inputs: {"output": inputs["x"] @ weight.T}


    class Wrong(Running):
        sign = -1
"""


def test_a_runner_is_called_and_an_ignored_key_is_refused(project):
    project.write("site/careless.py", PLUGINS)
    classes = ("Raw", "Blind", "Casting", "Running", "Wrong")
    project.install("site", "careless", {name.lower(): f"careless:{name}" for name in classes})
    weight = torch.linspace(-1, 1, 8).reshape(2, 4)
    torch.save({"weight": weight}, project / "net.pt")
    recipe = {
        "source": {"path": "net.pt"},
        "model": {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 2, "bias": False},
        "inputs": {"x": {"shape": ["batch", 4]}},
        "artifacts": {
            "ignores": {"format": "blind", "prune": {"sparsity": 0.5}},
            "casts": {"format": "casting", "dtype": "float16"},
            "right": {"format": "running"},
            "wrong": {"format": "wrong"},
        },
    }
    project.recipe("net", recipe)
    env = {"PYTHONPATH": str(project / "site")}
    refused = " ".join(project.doit("net.artifacts.right.dtype=float16", env=env, ok=False).output.split())
    assert "dtype can't be used here: format running doesn't apply it" in refused and "`honours`" in refused
    run = project.doit("--continue", env=env, ok=False)
    outcomes = {"ignores": "failed", "casts": "built", "right": "built", "wrong": "failed"}
    assert run.outcomes == {f"net:{name}": outcome for name, outcome in outcomes.items()}
    assert "prune can't be used here: format blind wrote its file without" in " ".join(run.output.split())
    assert project.artifacts()["net/casts.raw"] == weight.half().numpy().tobytes()
    assert project.manifest("net:right")["checks"]["outputs"]["error"] < 1e-6
