import os
import pty
import subprocess
import sys
from pathlib import Path

# Ends only once the test has seen its progress.
WAITING = """
import os, sys, time
while not os.path.exists("seen"):
    time.sleep(0.05)
open(sys.argv[1], "w").write("x")
"""


def test_a_terminal_gets_progress_and_colour(weights_project):
    project = weights_project
    slow = {"format": "command", "file": "slow", "run": [sys.executable, "-c", WAITING, "{output}"]}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": {"slow": slow}})
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    doit = Path(sys.executable).with_name("doit")
    with subprocess.Popen([doit], cwd=project.root, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        while b"1 built" not in shown:
            shown += os.read(ours, 4096)
            if b"working" in shown and b"running" in shown:
                project.write("seen", "")
    os.close(ours)
    assert process.returncode == 0 and b"\x1b[32mbuilt" in shown


def test_a_pipe_that_is_not_unicode_still_gets_the_reason(weights_project):
    weights_project.doit("net:half")
    run = weights_project.doit("net:half", "net.artifacts.half.dtype=bf16", env={"PYTHONIOENCODING": "ascii"})
    assert "(dtype: float16 -> bfloat16)" in run.output
