import pytest

from weightsmith.engine.cluster import packing as cluster_code
from weightsmith.engine.cluster import versions
from weightsmith.engine.cluster.packing import code_files
from weightsmith.errors import WeightsmithError


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("pass\n")


def test_only_the_projects_modules_are_sent(tmp_path):
    root = tmp_path / "project"
    touch(root, "net.py", "third-party/lib/block.py", "net.yaml", ".env", ".secrets.py", ".git/hook.py")
    touch(root, "env/pyvenv.cfg", "env/bin/tool.py", "conda/conda-meta/x", "conda/os.py", "artifacts/made.py")
    touch(tmp_path, "elsewhere/linked.py")
    (root / "link").symlink_to(tmp_path / "elsewhere")
    (root / "link/back").symlink_to(root)
    (root / "up").symlink_to(tmp_path)
    (root / "gone.py").symlink_to("nothing")
    found = code_files([root, root / "third-party"], [root / "artifacts"])
    assert [file.relative_to(root).as_posix() for file in found] == [
        "net.py",
        "link/linked.py",
        "third-party/lib/block.py",
    ]


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_BYTES", "MOST_FOLDERS"])
def test_too_much_code_is_refused(tmp_path, monkeypatch, limit):
    touch(tmp_path, "a/a.py", "b/b.py", "c/c.py")
    monkeypatch.setattr(cluster_code, limit, 2)
    with pytest.raises(WeightsmithError, match=r"project\.code holds more than"):
        code_files([tmp_path], [])


def test_two_installs_that_changed_while_they_ran_are_not_the_same_code(monkeypatch):
    unchanged = versions.current_versions()
    monkeypatch.setattr(versions, "digest_own_code", lambda: "edited")
    changed = versions.current_versions()
    assert versions.version_mismatch(unchanged, unchanged, []) == ""
    for theirs, ours in [(changed, changed), (changed, unchanged), (unchanged, changed)]:
        assert "has other code" in versions.version_mismatch(theirs, ours, [])
