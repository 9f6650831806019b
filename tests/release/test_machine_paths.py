import pickle
import sys
import zipfile

import pytest

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.release.assemble.machine_paths import MachinePaths


@pytest.mark.skipif(sys.platform == "win32", reason="has no /usr")
def test_a_top_level_home_counts_only_before_a_name_in_it(project, monkeypatch):
    monkeypatch.setenv("HOME", "/usr")
    paths = MachinePaths(Project(project.root))
    assert paths.find(b"\x12/level3/usr/conv/Conv_output_0") is None
    assert paths.find(b"/usr/conv \x00/usr/bin/thing\x00") == "/usr/bin/thing"
    assert paths.find(b"https://example.org/usr/bin/thing /usr/binder") is None
    monkeypatch.setenv("HOME", "/")
    assert MachinePaths(Project(project.root)).find(b"/usr/bin/thing") is None


@pytest.mark.skipif(sys.platform == "win32", reason="spells paths otherwise")
@pytest.mark.parametrize("size", [1, 7, 4096])
def test_only_a_whole_name_counts_wherever_a_block_ends(project, monkeypatch, size):
    monkeypatch.setenv("HOME", "/home/pete")
    paths = MachinePaths(Project(project.root))

    def screened(data):
        return b"".join(paths.screen("a", (data[at : at + size] for at in range(0, len(data), size))))

    others = b" " * 900 + b"/home/peter/a /home/pete-2 /home/pete.b/c" + b" " * 900
    assert screened(others) == others
    pickled = [pickle.dumps("in /home/pete", protocol) for protocol in (2, 4)]
    for ours in (b"/home/pete", b"/home/pete/a", b"in /home/pete. ", b"\x12\x0a/home/peteB", *pickled):
        for data in (ours, others + ours, ours + others):
            with pytest.raises(WeightsmithError, match="a holds a path of this machine, /home/pete"):
                screened(data)


def test_a_path_is_found_in_a_compressed_member_of_an_archive(project, tmp_path):
    paths, file = MachinePaths(Project(project.root)), tmp_path / "a.zip"
    file.write_bytes(b"no archive")
    paths.screen_archive("a", file)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("code/debug", f"File {project.root / 'net.py'}, line 3\n" * 20)
    assert paths.find(file.read_bytes()) is None
    with pytest.raises(WeightsmithError, match=r"a holds a path of this machine, .*net\.py"):
        paths.screen_archive("a", file)
