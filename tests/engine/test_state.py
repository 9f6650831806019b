"""The folder .weightsmith/."""

import threading
from concurrent.futures import ThreadPoolExecutor

from weightsmith.engine.project.state import State


def test_threads_can_make_the_same_folder_at_once(tmp_path):
    together = threading.Barrier(4)

    def make(state):
        together.wait()
        return state.make_folder(state.folder / "logs" / "net").is_dir()

    with ThreadPoolExecutor(together.parties) as pool:
        for number in range(300):
            (tmp_path / str(number)).mkdir()
            assert all(pool.map(make, [State(tmp_path / str(number))] * together.parties))


def test_a_file_in_a_folders_place_is_cleared_away(tmp_path):
    state = State(tmp_path)
    state.folder.write_text("debris")
    assert state.make_folder(state.folder / "logs").is_dir()
