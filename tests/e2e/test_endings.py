"""A closed pipe, a signal and a kill leave no traceback, and nothing that the next run doesn't clear."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench.bench_project import fill
from tests.e2e.faults import debris
from tests.e2e.test_command_reads import script
from tests.servers.ports import wait_until
from tests.servers.web import Web, serving


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("doit", 0),
        ("doit -n 2 --reporter console", 0),
        ("doit net.artifacts.body.keep=[none]", 1),
        ("doit list --all", 0),
        ("doit clean", 0),
        ("weightsmith status", 141),
        ("weightsmith --help", 141),
    ],
)
def test_a_closed_pipe(weights_project, words, status):
    program, *arguments = words.split()
    reader, writer = os.pipe()
    os.close(reader)
    command = [Path(sys.executable).with_name(program), *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        command, cwd=weights_project.root, env=environment, stdout=writer, stderr=subprocess.PIPE, text=True
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, "")
    assert not debris(weights_project)
    if words == "doit":
        assert weights_project.doit().outcomes == {}


@pytest.mark.parametrize("options", [[], ["-n", "2"]])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_a_job(project, tmp_path, number, options):
    script(project, "import os, time\nif os.getenv('WAIT'): open('started', 'w'), time.sleep(600)")
    (temporary := tmp_path / "tmp").mkdir()
    process = project.start("doit", *options, env={"TMPDIR": str(temporary), "WAIT": "1"})
    wait_until((project / "started").exists)
    process.send_signal(number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode and "interrupted" in output and "Traceback" not in output
    project.doit(env={"TMPDIR": str(temporary)})
    assert not debris(project) and not os.listdir(temporary)


def test_sigterm_removes_the_download_of_a_command_without_a_project(project, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    with serving(Web()) as web:
        web.files["net.ckpt"], web.faults = bytes(1000), ["stall"]
        process = project.start(
            "weightsmith", "inspect", f"{web.url}/net.ckpt", env={"TMPDIR": str(temporary)}
        )
        assert web.stalled.wait(120)
        process.terminate()
        assert (process.communicate(timeout=60)[0], process.returncode) == ("", 143)
    assert not os.listdir(temporary)


@pytest.mark.slow
def test_the_next_run_clears_up_after_a_killed_tune(project, tmp_path):
    fill(project, {"it": {"format": "onnx", "check": {"tolerance": 0.9}}})
    (temporary := tmp_path / "tmp").mkdir()
    process = project.start("weightsmith", "tune", "net:it", "--for", "size", env={"TMPDIR": str(temporary)})
    assert any("dynamic int8" in line for line in process.stdout)
    process.kill()
    process.communicate()
    assert (project / ".weightsmith/tune").exists() and os.listdir(temporary)
    project.doit()
    assert not (project / ".weightsmith/tune").exists() and not os.listdir(temporary) and not debris(project)
