"""The one way to start a worker, hear from it, and learn of its end."""

import os
import re
import sys
import time

import pytest

from weightsmith.engine.run.process import JobFailedError, WorkerProcess
from weightsmith.processes import ProcessError
from weightsmith.progress import listening

WORKER = """
import os, signal, threading, time
from weightsmith.engine.run.messages import Advice, Progress, report_failure
from weightsmith.engine.run.process import serve
from weightsmith import progress

class Block:
    def forward(self):
        print("terminate called after throwing an instance of 'E'\\n  what():  no such axis", flush=True)
        os.abort()

def handle(request, send_reply):
    print("in the log")
    send_reply(Progress("working"))
    if request == "fail":
        return report_failure(FileNotFoundError(2, "No such file", "a.npy"), {"read:a.npy": None})
    if request == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if request == "library":
        send_reply(Advice("Try it without `dtype`."))
        import numpy as np
        wild = np.lib.stride_tricks.as_strided(np.ones(1), (9,), (1 << 60,))
        threading.Thread(target=np.sum, args=[wild]).start()
        time.sleep(600)
    if request == "model":
        Block().forward()
    if request == "count":
        progress.REPORT_SECONDS = 0
        with progress.counting(4) as advance:
            progress.parallel_map(advance, [1, 1, 1], 3)
    if request == "hang":
        time.sleep(600)
    return os.environ["TMPDIR"]

serve(str, handle)
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "toy_worker.py").write_text(WORKER)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    worker = WorkerProcess("toy_worker", environment, str(tmp_path / "log"), tmp_path / "notes")
    yield worker
    worker.close()


def test_it_serves_several_requests_and_its_temporary_folder_goes_with_it(worker, tmp_path):
    stages = []
    with pytest.raises(JobFailedError, match=r"a\.npy: No such file") as failure:
        next(worker.ask("fail", str, stages.append))
    assert (failure.value.found, failure.value.cause) == ({"read:a.npy": None}, "missing_input")
    temporary = next(worker.ask("answer", str, stages.append))
    assert stages == ["working", "working"] and os.path.isdir(temporary)
    assert (tmp_path / "log").read_text().count("in the log") == 2
    worker.close()
    assert not worker.is_alive and not os.path.exists(temporary) and not os.listdir(tmp_path / "notes")


def test_what_it_counts_reaches_the_listener(worker):
    shares = []
    with listening(shares.append):
        next(worker.ask("count", str, lambda stage: None))
    assert [share and share.fraction for share in shares] == [0.25, 0.5, 0.75, None]


def test_its_death_is_reported_with_the_stage(worker):
    with pytest.raises(ProcessError, match=r"killed by SIGKILL while working\. .* up to about 2.* GB"):
        next(worker.ask("die", str, lambda stage: None, memory=2_000_000_000))


def test_a_crash_in_a_library_names_it_and_has_the_advice_of_the_format(worker):
    with pytest.raises(ProcessError) as crash:
        next(worker.ask("library", str, lambda stage: None))
    assert re.search(r"while working, in numpy \d\S+ \(\w+\)\. Try it without `dtype`\.", str(crash.value))


def test_a_crash_in_the_users_code_shows_the_class_and_the_line(worker):
    with pytest.raises(ProcessError) as crash:
        next(worker.ask("model", str, lambda stage: None))
    assert "SIGABRT while working, under Block.forward: no such axis." in str(crash.value)
    assert str(crash.value).endswith("in forward\n    os.abort()")


def test_a_deadline_ends_it(worker):
    with pytest.raises(TimeoutError):
        next(worker.ask("hang", str, lambda stage: worker.set_deadline(time.monotonic())))
