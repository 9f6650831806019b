"""What a worker process runs. A spawned process can't import these from a package's `__main__`."""

import re
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

from benchmarks.damage.subjects import SUBJECTS
from benchmarks.damage.trials import Bench


@contextmanager
def _bench(model, seed):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        yield Bench(SUBJECTS[model], Path(folder), seed)


def run_subject(model, seed, injuries):
    """All the trials of one model under one seed, and the CPU time that they took."""
    start = time.process_time()
    with _bench(model, seed) as bench:
        return list(bench.all_trials(injuries)), time.process_time() - start


def run_trial(name):
    """A list with the trial of that name, or an empty one."""
    match = re.fullmatch(r"(\d+)/(\w+)/(\d+)/(\d+)", name)
    if match is None or match[2] not in SUBJECTS:
        return []
    with _bench(match[2], int(match[1])) as bench:
        index, number = int(match[3]), int(match[4])
        if index >= len(bench.setups):
            return []
        return list(bench.trials(index, count=number, only=number))
