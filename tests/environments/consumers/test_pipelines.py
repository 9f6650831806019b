"""diffusers pipelines go from `init` to Optimum's loader."""

import os
import re
from pathlib import Path

import diffusers
import numpy as np

from tests.environments.consumers.drawing import picture
from tests.kinds import pipelines


def test_optimum_draws_the_pictures_that_diffusers_does(project):
    makers = {"sd": pipelines.stable_diffusion, "sdxl": pipelines.sdxl}
    for name, make in makers.items():
        make().save_pretrained(project / name)
        # Older repositories lack this key, for which Optimum has another default than diffusers.
        config = project / name / "vae/config.json"
        config.write_text(re.sub(r'"scaling_factor": [\d.]+,', "", config.read_text()))
        project.weightsmith("init", name)
    output = project.doit("sd:onnx", "sdxl:onnx").output
    assert "warning" not in output
    folders = [project / f"artifacts/{name}/onnx" for name in makers]
    project.run(os.environ["TOOLCHAIN_PYTHON"], "-P", Path(__file__).with_name("drawing.py"), *folders)
    for name, folder in zip(makers, folders, strict=True):
        expected = picture(diffusers.DiffusionPipeline.from_pretrained(project / name))
        np.testing.assert_allclose(np.load(f"{folder}.npy"), expected, atol=1e-3)
