"""Times whole processes side by side, so that every figure is a ratio from one run."""

import compileall
import contextlib
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class Contender:
    """Commands that run one after another in `cwd`. `prepare` runs before each round, untimed."""

    commands: Sequence[Sequence[str | Path]]
    cwd: Path
    prepare: Callable[[], None] = lambda: None


def program(name: str) -> str:
    """A program of this Python environment."""
    return shutil.which(name, path=Path(sys.executable).parent) or sys.exit(f"{name} is not installed")


def new_project(root: Path) -> Path:
    (root / "recipes").mkdir(parents=True, exist_ok=True)
    for name in ("dodo.py", "doit.cfg"):
        shutil.copy(REPOSITORY / name, root)
    return root


def forget_builds(root: Path) -> None:
    """Make the next doit a cold one."""
    for name in ("artifacts", ".weightsmith"):
        shutil.rmtree(root / name, ignore_errors=True)


def seconds(contender: Contender) -> float:
    contender.prepare()
    # Otherwise one contender's unwritten pages slow the next one's fsync.
    if hasattr(os, "sync"):
        os.sync()
    start = time.perf_counter()
    for command in contender.commands:
        done = subprocess.run(command, cwd=contender.cwd, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def race(contenders: Mapping[str, Contender], rounds: int = 5) -> dict[str, float]:
    """Each one's median seconds over interleaved rounds, after one round to warm the page cache."""
    # As installing does, and as torch has it. An editable install may be barred from writing bytecode.
    compileall.compile_dir(REPOSITORY / "src", quiet=1)
    times = [{name: seconds(each) for name, each in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in contenders}


def peak_megabytes(contender: Contender) -> float:
    """The largest resident memory, summed over the process tree, sampled every 5 ms."""
    contender.prepare()
    peak = 0
    for command in contender.commands:
        with tempfile.TemporaryFile("w+") as output:
            process = psutil.Popen(command, cwd=contender.cwd, stdout=output, stderr=output)
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
                time.sleep(0.005)
            if process.returncode:
                output.seek(0)
                sys.exit(f"{command} failed:\n{output.read()}")
    return peak / 1e6


def print_race(title: str, times: Mapping[str, float], baseline: str) -> None:
    print(f"\n{title} ({os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()})")
    for name, value in times.items():
        print(f"  {name:<44} {value:8.3f} s  {times[baseline] / value:6.2f}x")
