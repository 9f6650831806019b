"""A range of sizes that the recipe declares, in the files that have a place for one."""

import json

import onnxruntime
import pytest
import torch

from tests.staging import Staged
from weightsmith.errors import WeightsmithError
from weightsmith.inspection.inspect import inspect
from weightsmith.recipes.recipe import read_recipe

LIMITS = {"min": 32, "max": 1024, "multiple_of": 8}
KEY = "weightsmith.size_ranges"


class Framer(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def cropped(self, x):
        if x.shape[1] > 3000:
            x = x[:, :3000]
        return self(x).sum(1)

    def framed(self, x):
        if x.shape[1] % 8:
            x = x[:, : x.shape[1] // 8 * 8]
        return self(x.reshape(x.shape[0], -1, 8, 2).mean(2))


def recipe(artifacts, call="forward", limits=LIMITS, size=64):
    return {
        "source": "model",
        "model": {"_target_": f"{__name__}.Framer"},
        "call": call,
        "inputs": {"the x": {"shape": ["batch", "time", 2]}},
        "dims": {"time": {"size": size} | limits},
        "artifacts": artifacts,
    }


@pytest.mark.parametrize(
    ("call", "limits", "size", "taken", "refused"),
    [
        ("forward", LIMITS, 64, [32, 40, 1024], [24, 33, 1032]),
        ("cropped", {"max": 3000}, 64, [1, 3000], [3001]),
        ("framed", {"multiple_of": 8}, 64, [8, 16, 4000], [12]),
        ("forward", {"min": 2, "max": 2}, [2, 2], [2], [1, 3]),
    ],
)
def test_a_pt2_takes_the_sizes_of_its_range_and_no_others(tmp_path, call, limits, size, taken, refused):
    artifact = Staged(tmp_path, recipe({"it": {"format": "pt2"}}, call, limits, size))
    run = torch.export.load(artifact.path).module()
    source = getattr(artifact.materials.model().module, call)
    for time in taken:
        x = torch.linspace(0, 1, 6 * time).reshape(3, time, 2)
        torch.testing.assert_close(run(x), source(x))
    for time in refused:
        with pytest.raises(AssertionError, match="Guard failed"):
            run(torch.ones(3, time, 2))


@pytest.mark.parametrize("format_", ["pt2", "torchscript"])
def test_the_signature_has_the_range_of_a_dynamic_axis_only(tmp_path, format_):
    artifacts = {"ranged": {"format": format_}, "fixed": {"format": format_, "dynamic": ["batch"]}}
    ranged, fixed = (Staged(tmp_path, recipe(artifacts), name) for name in artifacts)
    files = {"signature.json": ""}
    if format_ == "pt2":
        torch.export.load(ranged.path, extra_files=files)
    else:
        torch.jit.load(ranged.path, _extra_files=files)
    assert (
        json.loads(files["signature.json"])["size_ranges"]
        == ranged.details["size_ranges"]
        == {"time": LIMITS}
    )
    assert inspect(ranged.path)["properties"]["sizes"] == ["time from 32 up to 1024 in multiples of 8"]
    assert "sizes" not in inspect(fixed.path)["properties"] and "size_ranges" not in fixed.details


def with_variant(time):
    return recipe(
        {"base": {"format": "onnx"}, "it": {"format": "onnx", "from": "base", "dims": {"time": time}}}
    )


def limits_in(path):
    return json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map[KEY])["time"]


@pytest.mark.parametrize(("time", "narrowed"), [(128, {}), ({"size": 64, "max": 512}, {"max": 512})])
def test_an_onnx_variant_keeps_or_narrows_its_parents_range(tmp_path, time, narrowed):
    variant = Staged(tmp_path, with_variant(time), "it")
    assert limits_in(variant.materials.parent.path) == LIMITS
    assert limits_in(variant.path) == variant.details["size_ranges"]["time"] == LIMITS | narrowed
    assert KEY in inspect(variant.path)["metadata"]


@pytest.mark.parametrize(
    "time",
    [
        2048,
        33,
        "batch * 64",
        *({"size": 64} | wider for wider in ({"max": 2048}, {"min": 0}, {"multiple_of": 4})),
    ],
)
def test_an_onnx_variant_cannot_widen_the_range(tmp_path, time):
    with pytest.raises(WeightsmithError, match=r"it.dims.time.* not from 32 up to 1024 in multiples of 8"):
        read_recipe("net", with_variant(time), "net.yaml", tmp_path)


@pytest.mark.slow
def test_a_variant_is_built_again_when_its_range_changes(project):
    data = with_variant({"size": 64, "max": 512})
    data["model"] = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 2}
    project.recipe("net", data)
    project.doit()
    assert project.doit("net.artifacts.it.dims.time.max=256").outcomes == {"net:it": "built"}
    assert limits_in(project / "artifacts/net/it.onnx")["max"] == 256
