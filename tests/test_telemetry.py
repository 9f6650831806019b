import os
import subprocess
import sys

import numpy as np
import pytest

from tests.project import REPOSITORY
from weightsmith.telemetry import OPT_OUTS


@pytest.fixture
def unset(monkeypatch):
    for name in OPT_OUTS:
        monkeypatch.delenv(name)


def test_a_command_has_every_opt_out_unless_the_user_has_set_it(project, unset):
    np.savez(project / "w.npz", w=np.ones(2, "f4"))
    run = ["sh", "-c", 'env > "$0"', "{output}"]
    artifact = {"format": "command", "file": "env.txt", "run": run}
    project.recipe("net", {"source": {"path": "w.npz"}, "artifacts": {"env": artifact}})
    project.doit(env={"YOLO_OFFLINE": "false"})
    seen = (project / "artifacts/net/env.txt").read_text().splitlines()
    assert {f"{name}={value}" for name, value in (OPT_OUTS | {"YOLO_OFFLINE": "false"}).items()} <= {*seen}


def test_the_hubs_client_knows_that_it_is_off_in_a_program_that_uses_the_api(unset):
    code = "import weightsmith, huggingface_hub.constants as c; print(c.HF_HUB_DISABLE_TELEMETRY)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_the_tests_have_every_opt_out_and_the_docs_name_it():
    page = (REPOSITORY / "docs/reference/trust.md").read_text()
    assert [name for name in OPT_OUTS if name not in os.environ or f"`{name}`" not in page] == []
