"""Files on other systems: their rules for replacing them, their locks, and what their desktops leave."""

import io
import tarfile

import numpy as np
import pytest

from tests.release.releasing import add_net, make_key, release
from tests.systems.systems import SystemProject
from weightsmith.checkpoints.folders import distributed_files
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.release.verify import signing
from weightsmith.storage.paths import expand, files_under


def test_a_read_only_file_is_synced_replaced_and_removed(system):
    system.python("""
        import os
        from pathlib import Path
        from weightsmith.storage.atomic import remove_path, sync_tree, write_atomically
        os.makedirs("old/inner")
        for name in ("old/inner/a", "b", "c"):
            Path(name).write_bytes(b"old")
            os.chmod(name, 0o444)
        sync_tree(Path("old"))
        assert not os.stat("old/inner/a").st_mode & 0o200
        remove_path("old")
        remove_path("b")
        write_atomically("c", b"new", durable=True)
    """)
    assert not (system / "old").exists() and not (system / "b").exists()
    assert (system / "c").read_bytes() == b"new"


@pytest.mark.slow
def test_a_file_in_use_is_waited_for_and_then_refused_with_a_remedy(windows):
    output = windows.python("""
        import os, threading
        from pathlib import Path
        from weightsmith.engine.results import failure_message
        from weightsmith.storage.atomic import replace_path, write_atomically
        for name in ("old", "new"):
            os.mkdir(name)
            Path(name, "a").write_bytes(name.encode())
        with open("old/a", "rb"):
            try:
                write_atomically("old/a", b"lost")
            except PermissionError as error:
                print(failure_message(error))
        assert os.listdir("old") == ["a"] and Path("old/a").read_bytes() == b"old"
        threading.Timer(0.1, open("old/a", "rb").close).start()
        write_atomically("old/a", b"later")
        assert Path("old/a").read_bytes() == b"later"
        replace_path("new", "old")
    """)
    assert "old/a" in output and "Close that program" in output
    assert files_under(windows.root) == ["dodo.py", "old/a", "script.py"]
    assert (windows / "old/a").read_bytes() == b"new"


def test_a_lock_is_waited_for(system):
    output = system.python("""
        import threading
        from pathlib import Path
        from weightsmith.storage.locks import locked
        waiting = threading.Event()
        def second():
            with locked(Path("locks/a"), waiting.set):
                print("second")
        with locked(Path("locks/a"), lambda: print("nobody has it")):
            threading.Thread(target=second).start()
            assert waiting.wait(60)
            print("first", flush=True)
    """)
    assert output.split() == ["first", "second"]


def test_large_files_are_linked_or_else_copied(system):
    system.python("""
        import os
        from pathlib import Path
        from weightsmith.storage import sharing
        from weightsmith.storage.store import copy_file
        sharing.LARGE_BYTES = 3
        Path("a").write_bytes(b"weights")
        assert sharing.share_file("a", "linked/a") and os.path.samefile("a", "linked/a")
        copy_file("a", "copied/a")
        sharing.link_for_reading(Path("second"), Path("a"))
        assert os.path.samefile("a", "second")

        def refuse(*_):
            raise OSError("exFAT has no links")
        os.link = os.symlink = refuse
        assert not sharing.share_file("copied/a", "linked/b")
        sharing.link_for_reading(Path("third"), Path("a"))
        sharing.link_for_reading(Path("folder"), Path("copied"))
    """)
    assert [(system / name).read_bytes() for name in ("copied/a", "second", "third")] == [b"weights"] * 3
    assert not (system / "linked/b").exists() and not (system / "folder").exists()


def test_the_machine_is_measured(system):
    output = system.python("""
        from pathlib import Path
        from weightsmith import memory, threads
        from weightsmith.engine.disk_space import _free_space
        with memory.avoid_fragmentation():
            memory.share_one_heap()
        print(threads.usable_cores(), memory.available_memory(), _free_space(Path()))
    """)
    assert [int(figure) > 0 for figure in output.split()] == [True] * 3


def test_a_stamp_waits_for_the_tick_of_the_last_write_where_ctime_is_the_creation(windows):
    output = windows.python("""
        import os, time
        from weightsmith.storage.stamps import stable_stamp
        from weightsmith.tracking.hooks.files import FileHooks
        os.utime("dodo.py", (1e9, 1e9))
        time.time_ns = lambda: 10**18 + 1000
        time.sleep = lambda seconds: print("waits")
        stable_stamp("dodo.py")
        FileHooks(print).stable_stamp("dodo.py")
    """)
    assert output.split() == ["waits", "waits"]


def test_windows_has_its_own_names(windows):
    windows.python("""
        import os
        from pathlib import Path
        from weightsmith.engine.project.toolchains import _executable
        from weightsmith.storage.digests import digest_variable
        from weightsmith.tracking.facts import Observer
        from weightsmith.tracking.hooks.files import _database_path
        os.mkdir("venv")
        assert Path(_executable("venv", Path.cwd())).parts[-3:] == ("venv", "Scripts", "python.exe")
        assert digest_variable("Width", {"WIDTH": "1"}) != digest_variable("Width", {"WIDTH": "2"})
        assert Observer(Path.cwd(), []).content("venv") is None
        assert _database_path("file:///C:/my%20data/a.db?mode=ro") == "C:/my data/a.db"
    """)


def test_desktop_files_are_in_no_folder_or_glob_unless_they_are_named(tmp_path):
    project = SystemProject(tmp_path, "linux")
    for name in ("a.npy", ".hidden", ".DS_Store", "._a.npy", "Thumbs.db", "inner/desktop.ini"):
        project.write(f"data/{name}", "")
    assert files_under(project / "data") == [".hidden", "a.npy"]
    assert expand("data", project.root) == ["data/.hidden", "data/a.npy"]
    assert expand("data/**", project.root) == ["data/.hidden", "data/a.npy"]
    assert expand("data/Thumbs.db", project.root) == ["data/Thumbs.db"]


def test_the_attributes_that_macos_stores_beside_a_checkpoint_are_no_part_of_it(tmp_path):
    for name in (".metadata", "._.metadata", "__0_0.distcp", ".___0_0.distcp"):
        (tmp_path / name).touch()
    assert [file.name for file in distributed_files(tmp_path)] == [".metadata", "__0_0.distcp"]

    weights = io.BytesIO()
    np.savez(weights, weight=np.ones(3))
    members = {"net/._model.safetensors.index.json": b"\0\5\26\7", "net/net.npz": weights.getvalue()}
    with tarfile.open(tmp_path / "net.tar", "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert list(open_checkpoint(tmp_path / "net.tar").tree) == ["weight"]


@pytest.mark.slow
def test_a_signature_holds_after_finder_has_shown_the_release(project, tmp_path):
    public = make_key(tmp_path / "key.pem").read_bytes()
    add_net(project)
    folder = release(project, f"release.sign.key={tmp_path / 'key.pem'}")
    (folder / ".DS_Store").touch()
    (folder / "net/._half.safetensors").touch()
    assert signing.signature_fault(folder, folder / "model.sig", public) is None
    (folder / "net/.other").touch()
    assert signing.signature_fault(folder, folder / "model.sig", public)
