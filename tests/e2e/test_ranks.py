import shutil

import pytest
import torch

from tests.checkpoints.oracle import network
from tests.checkpoints.ranks import fsdp_state, save_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_rank_is_an_input(project, tmp_path):
    files = save_ranks(project / "actor", 2, fsdp_state)
    for name, source in (("folder", "actor"), ("file", f"actor/{files[0].name}")):
        project.recipe(
            name, {"source": {"path": source}, "artifacts": {"w": {"format": "torch", "file": "w.pt"}}}
        )
    project.doit()
    assert project.doit().outcomes == {}

    shutil.copy(save_ranks(tmp_path / "later", 2, lambda: fsdp_state(1))[1], files[1])
    assert set(project.doit().outcomes) == {"folder:w", "file:w"}
    wanted = network().state_dict()
    wanted["2.weight"][1] += 1
    for name in ("folder", "file"):
        torch.testing.assert_close(torch.load(project / f"artifacts/{name}/w.pt"), wanted, rtol=0, atol=0)

    files[1].unlink()
    assert f"missing: {files[1].name}" in project.doit(ok=False).output
