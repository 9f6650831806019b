import sys

import pytest

from weightsmith.engine.project import Project
from weightsmith.release.machine_paths import MachinePaths


@pytest.mark.skipif(sys.platform == "win32", reason="has no /usr")
def test_a_top_level_home_counts_only_before_a_name_in_it(project, monkeypatch):
    monkeypatch.setenv("HOME", "/usr")
    paths = MachinePaths(Project(project.root))
    assert paths.find(b"\x12/level3/usr/conv/Conv_output_0") is None
    assert paths.find(b"/usr/conv \x00/usr/bin/thing\x00") == "/usr/bin/thing"
    monkeypatch.setenv("HOME", "/")
    assert MachinePaths(Project(project.root)).find(b"/usr/bin/thing") is None
