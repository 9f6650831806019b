"""Asks the consumers, each in its own process, what a model answers."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.cbook
import numpy as np

from tests.environments.consumers.in_python import TEXTS
from weightsmith.telemetry import turn_off_telemetry

HERE = Path(__file__).parent


def ask(jobs):
    """Each job's arrays by name, or its `failure`. Jobs share processes, since the imports take longest."""
    turn_off_telemetry()
    picture = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    with tempfile.TemporaryDirectory() as folder:
        jobs = [job | {"picture": picture, "result": f"{folder}/{n}.npz"} for n, job in enumerate(jobs)]
        pythons = {"Optimum": os.environ["TOOLCHAIN_PYTHON"], "transformers.js": None}
        for python in (sys.executable, pythons["Optimum"]):
            if own := [job for job in jobs if pythons.get(job["library"], sys.executable) == python]:
                Path(folder, "jobs.json").write_text(json.dumps(own, default=str))
                subprocess.run([python, "-P", HERE / "in_python.py", f"{folder}/jobs.json"], check=True)
        return [
            _in_node(job) if job["library"] == "transformers.js" else dict(np.load(job["result"]))
            for job in jobs
        ]


def _in_node(job):
    arguments = [job["task"], job["folder"], job.get("dtype", "fp32"), json.dumps(TEXTS)]
    done = subprocess.run(["node", HERE / "in_node.mjs", *arguments], capture_output=True, text=True)
    if done.returncode:
        return {"failure": done.stderr[-2000:]}
    return {name: np.array(value) for name, value in json.loads(done.stdout.splitlines()[-1]).items()}


def difference(found, expected):
    """The largest relative error of an output, and whether the generated tokens are the same."""
    errors = [
        np.linalg.norm(found[name] - expected[name]) / np.linalg.norm(expected[name])
        for name in found.keys() - {"tokens"}
    ]
    return max(errors, default=0.0), np.array_equal(found.get("tokens"), expected.get("tokens"))
