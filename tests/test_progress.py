"""Counting a stage's work, and showing it with the time left."""

import threading
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

from weightsmith import progress
from weightsmith.engine import activity as activity_module
from weightsmith.engine.activity import Activity
from weightsmith.progress import Share, counted_map, counting, following, listening
from weightsmith.storage.digests import digest_file, sha256_file
from weightsmith.storage.remote.store import RemoteStore
from weightsmith.tasks.progress import _status, board
from weightsmith.tensors.batches import map_bytes
from weightsmith.tensors.tensor import CHUNK, ArrayTensor


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when the test adds to its `now`."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(activity_module, "time", clock)
    return clock


@pytest.fixture
def fractions(monkeypatch):
    """Every fraction that the test's counters reach."""
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    seen = []
    with listening(lambda share: share and seen.append(share.fraction)):
        yield seen


def test_the_time_left_follows_from_the_stage_and_not_from_the_job(clock):
    with board.showing(Activity("net:half")) as activity:
        clock.now += 100
        activity.set("writing")
        with counting(50) as advance:
            clock.now += 1
            advance(0.25)
            assert _status(activity) == "writing 1%  101 s, about 3 min left"
            clock.now += 11
            advance(19.75)
            assert _status(activity) == "writing 40%  112 s, about 18 s left"
            clock.now += 10
            assert _status(activity) == "writing 40%  122 s, about 8 s left"
            clock.now += 10
            assert _status(activity) == "writing 40%  132 s"
        assert _status(activity) == "writing  132 s"


def test_reports_are_few_and_come_from_the_outermost_counter(clock):
    shares = []
    with listening(shares.append):
        with counting(1) as quick:
            quick(1)
        with counting(1000) as outer, counting(1) as inner:
            for _ in range(1000):
                clock.now += 1 / 1024
                outer(1)
                inner(1)
    assert [share and round(share.fraction, 3) for share in shares] == [0.205, 0.41, 0.615, 0.82, None]


def test_a_resumed_download_is_timed_by_what_has_arrived_since(clock):
    shares = []
    with listening(shares.append), following() as reach:
        reach(0.5)
        clock.now += 10
        reach(0.75)
    assert shares == [Share(0.75, 10), None]


def test_jobs_side_by_side_have_their_own_counters(fractions):
    theirs = []

    def job():
        with listening(theirs.append), counting(2) as advance:
            advance(1)

    with counting(4) as advance:
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()
        advance(1)
    assert (fractions, theirs[0].fraction) == ([0.25], 0.5)


def test_tensors_count_chunk_by_chunk(fractions):
    tensors = [ArrayTensor(np.zeros(2 * CHUNK, "f4")) for _ in range(2)]
    map_bytes(lambda _, pieces: list(pieces), tensors, 2)
    assert fractions == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("digest", [digest_file, sha256_file])
def test_files_count_as_parts_of_the_whole(tmp_path, fractions, digest):
    (tmp_path / "a").write_bytes(bytes(2 << 20))
    counted_map(digest, [tmp_path / "a"] * 2, [2 << 20] * 2, 2)
    assert list(dict.fromkeys(fractions)) == [0.25, 0.5, 0.75, 1]


def test_a_transfer_with_a_shared_cache_is_followed(tmp_path, fractions):
    (tmp_path / "a").write_bytes(bytes(4 * fsspec.AbstractFileSystem.blocksize))
    store = RemoteStore(f"memory://{tmp_path.name}")
    store.upload("a", tmp_path / "a")
    assert fractions == [0.25, 0.5, 0.75, 1]
    store.download("a", tmp_path / "b")
    store.remove("a")
    assert fractions[4:8] == [0.25, 0.5, 0.75, 1]
