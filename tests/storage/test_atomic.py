import pytest

from weightsmith.storage import atomic


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("old_name", ["target", "target/old"])
@pytest.mark.parametrize("new_name", ["new", "new/inner"])
def test_files_and_folders_replace_each_other(tmp_path, monkeypatch, can_exchange, old_name, new_name):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda first, second: False)
    for name in (old_name, new_name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    atomic.replace_path(tmp_path / "new", tmp_path / "target")
    left = {
        path.relative_to(tmp_path).as_posix(): path.read_text()
        for path in tmp_path.rglob("*")
        if path.is_file()
    }
    assert left == {new_name.replace("new", "target"): new_name}
