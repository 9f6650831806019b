"""Random histories of edits, overrides, deletions and kills, each step held to a clean build.

The user's own files are put into every folder that a build writes to, and none may be lost. Some inputs are
saved while a job is reading them.

A long run: python -m tests.e2e.histories --steps 1000 --kills 150
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.checkpoint_files import LAYERS_CODE, MODEL_CODE, MODEL_KEYS, save_checkpoint
from tests.e2e.faults import KILL_SWITCH, assert_manifests_are_true, debris, part
from tests.project import Project
from tests.servers.ports import wait_until

# Few values each, so that a history often comes back to where it has been.
CHOICES = {
    "body": (0, 1, 2),
    "head": (0, 1),
    "optimizer": (0, 1, 2),
    "comment": (0, 1, 2),
    "dtype": ("float16", "bfloat16"),
    "sparsity": (0.25, 0.5),
    "shard_size": (None, 50),
    "max_size": (None, "1MB"),
    "label": ("a", "b"),
    "script": (0, 1),
    "code": ("relu", "tanh"),
    "tolerance": (0.1, 0.2),
    "config": (1, 2),
    # What the files of the data folder hold.
    "data": ((1,), (2,), (1, 2)),
    "table": (0, 1),
    "unread": (0, 1),
    "suffix": (0, 1, 2),
}
OVERRIDES = {
    "dtype": "net.artifacts.half.dtype",
    "sparsity": "net.artifacts.sparse.prune.sparsity",
    "max_size": "net.artifacts.half.check.max_size",
}
# Written without looking at the engine: what decides each artifact's bytes.
DECIDED_BY = {
    "net:half": ("body", "head", "dtype"),
    "net:bins": ("body", "head", "dtype"),
    "net:tool": ("body", "head", "dtype", "script"),
    "net:joined": ("body", "head", "dtype", "suffix"),
    "net:sparse": ("body", "head", "sparsity"),
    "net:body": ("body", "shard_size", "label"),
    "model:half": (),
    "reader:weights": ("config", "data"),
    "reader:tool": ("config", "data", "table"),
}
MODEL_STATE = ("code", "tolerance")
READER_STATE = ("config", "data", "table")
# No recipe names the files that these two read.
READER = """
import glob, json, safetensors.torch, torch
from pausing import pause

def make():
    print("made", file=open("reader.log", "a"))
    parts = [safetensors.torch.load_file(file)["part"] for file in sorted(glob.glob("data/*"))]
    module = torch.nn.Module()
    module.register_buffer("table", torch.cat(parts) + 10 * json.load(open("config.json"))["tens"])
    pause("reader:weights")
    return module
"""
READING_SCRIPT = """
import sys
from pausing import pause
open(sys.argv[2], "wb").write(open(sys.argv[1], "rb").read() + open("table.txt", "rb").read())
pause("reader:tool")
"""
# It gets suffix.txt as an argument, and only a shell reads it.
JOINING_SCRIPT = """
cat "$1" "$2" > "$3"
if [ "$PAUSE" = net:joined ] && mkdir "$MARKS/read"; then until [ -e "$MARKS/saved" ]; do sleep 0.02; done; fi
"""
# A job that is asked to says that it has read its inputs, and waits until the user has saved one. It does
# that in native code, so that none of it counts as a read.
PAUSING = """
import ctypes

def pause(task):
    wait = 'mkdir "$MARKS/read" && until [ -e "$MARKS/saved" ]; do sleep 0.02; done'
    ctypes.CDLL(None).system(f'[ "$PAUSE" = {task} ] && {wait}'.encode())
"""
# What can be saved during each job.
READ_BY = {
    "reader:weights": ("config", "data"),
    "reader:tool": ("table",),
    "net:joined": ("suffix",),
}
THEIRS = "mine"
SCRIPT = """
import pathlib, sys
pathlib.Path(sys.argv[2]).write_bytes(pathlib.Path(sys.argv[1]).read_bytes() + b'%d')
"""


def write_inputs(project, state, changed):
    if changed & {"body", "head", "optimizer"}:
        save_checkpoint(project / "net.ckpt", state["body"], state["head"], state["optimizer"])
    if "script" in changed:
        project.write("tool.py", SCRIPT % state["script"])
    if changed & {"comment", "dtype", "sparsity", "shard_size", "max_size"}:
        body = {
            "keep": ["body.*"],
            "shard_size": state["shard_size"],
            "metadata": {"label": "${oc.env:LABEL}"},
        }
        run = [sys.executable, "-S", "tool.py", "{input}", "{output}"]
        join = ["sh", "join.sh", "{input}", "suffix.txt", "{output}"]
        artifacts = {
            "half": {"format": "torch", "dtype": state["dtype"], "check": {"max_size": state["max_size"]}},
            "bins": {"format": "bins", "from": "half"},
            "tool": {"format": "command", "from": "half", "file": "tool.out", "run": run},
            "joined": {"format": "command", "from": "half", "file": "joined.out", "run": join, "deps": []},
            "sparse": {"format": "sparse", "prune": {"sparsity": state["sparsity"]}},
            "body": {"format": "safetensors", **body},
        }
        project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
        project.append("recipes/net.yaml", f"# {state['comment']}\n")
    if changed & set(MODEL_STATE):
        save_checkpoint(project / "model.ckpt")
        project.write("net.py", MODEL_CODE)
        project.write("layers.py", LAYERS_CODE.replace("relu", state["code"]))
        half = {"format": "torch", "dtype": "float16", "check": {"tolerance": state["tolerance"]}}
        project.recipe("model", {"source": {"path": "model.ckpt"}, **MODEL_KEYS, "artifacts": {"half": half}})
    if "config" in changed:
        project.write("config.json", json.dumps({"tens": state["config"]}))
    if changed == set(CHOICES):
        project.write("conf/config.yaml", "project: {cache: {remote: ../shared}}")
        project.write("pausing.py", PAUSING)
        project.write("join.sh", JOINING_SCRIPT)
        project.write("reader.py", READER)
        project.write("packer/__main__.py", READING_SCRIPT)
        run = ["sh", "-c", f"{sys.executable} -m packer {{input}} {{output}}"]
        tool = {"format": "command", "from": "weights", "file": "tool.out", "run": run, "deps": []}
        artifacts = {"weights": {"format": "safetensors"}, "tool": tool}
        project.recipe(
            "reader", {"source": "model", "model": {"_target_": "reader.make"}, "artifacts": artifacts}
        )
    if "data" in changed:
        shutil.rmtree(project / "data", ignore_errors=True)
        (project / "data").mkdir()
        for index, value in enumerate(state["data"]):
            safetensors.numpy.save_file({"part": np.full(2, value, np.float32)}, project / f"data/{index}")
    for name in changed & {"table", "unread", "suffix"}:
        project.write(f"{name}.txt", str(state[name]))


class History:
    def __init__(self, folder, seed):
        self.folder, self.random = Path(folder), random.Random(seed)
        self.project = Project(self.folder / "project")
        self.project.append("dodo.py", KILL_SWITCH)
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.state = {key: values[0] for key, values in CHOICES.items()}
        write_inputs(self.project, self.state, set(CHOICES))
        self.counts = Counter()
        self._clean_builds = {}
        self._built = set()
        # The user's own files, relative to the project. Each holds its own path.
        self._theirs = set()
        self.build({})

    def run(self, steps, kills):
        left = kills
        for step in range(steps):
            # A build may finish before its kill arrives, so the attempts come early rather than late.
            if self.random.random() < 2 * left / (steps - step):
                left -= self.kill()
            else:
                act = self.random.choices(
                    [
                        self.edit,
                        self.override,
                        self.damage,
                        self.touch,
                        self.move,
                        self.lose_state,
                        self.clean,
                        self.plant,
                        self.weed,
                        self.edit_during_a_job,
                    ],
                    [32, 15, 15, 7, 4, 3, 3, 9, 2, 10],
                )[0]
                self.counts[act.__name__] += 1
                self.build(act() or {})
            if (step + 1) % 100 == 0:
                print(f"{step + 1} steps passed, with {kills - left} kills", flush=True)
        return self.counts

    def edit(self, keys=tuple(CHOICES)):
        changed = set(self.random.sample(keys, min(self.random.choice([1, 1, 2]), len(keys))))
        for key in sorted(changed):
            self.state[key] = self.random.choice(
                [value for value in CHOICES[key] if value != self.state[key]]
            )
        before = (self.project / "net.ckpt").stat()
        write_inputs(self.project, self.state, changed)
        if self.random.random() < 0.5:
            os.utime(self.project / "net.ckpt", ns=(before.st_atime_ns, before.st_mtime_ns))

    def override(self):
        key = self.random.choice(list(OVERRIDES))
        return {key: self.random.choice(CHOICES[key])}

    def damage(self):
        path = self.project / "artifacts" / self.random.choice(list(self._ours()))
        before, content = path.stat(), path.read_bytes()
        if (how := self.random.choice(["delete", "truncate", "edit"])) == "delete":
            path.unlink()
        else:
            path.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if how == "edit" else b""))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def touch(self):
        for name in (
            "net.ckpt",
            "tool.py",
            "layers.py",
            "recipes/net.yaml",
            "artifacts/net/half.pt",
            "config.json",
            "data",
            "data/0",
        ):
            if self.random.random() < 0.5:
                (self.project / name).touch()

    def move(self):
        self.project.root = self.project.root.rename(self.folder / f"moved {self.counts['move']}")

    def lose_state(self):
        paths = (self.project / ".weightsmith").rglob("*")
        files = sorted(path for path in paths if path.is_file() and THEIRS not in path.name)
        for path in self.random.sample(files, self.random.choice([3, len(files)])):
            path.write_bytes(path.read_bytes()[: self.random.choice([0, 9])])
        self._built.clear()

    def clean(self):
        self.project.doit("clean", env={"LABEL": self.state["label"]})
        assert self._ours() == {}

    def plant(self):
        """Put a file into one folder of each kind that builds write to."""
        tops = [
            "artifacts",
            "artifacts/net/bins",
            ".weightsmith",
            ".weightsmith/cache",
            "../shared",
            "../tmp",
        ]
        for top in tops:
            folders = sorted(parent for parent, _, _ in os.walk(self.project / top))
            folder = self.random.choice(
                [*folders, self.project / top / "tmp", self.project / top / ".staging"]
            )
            name = os.path.relpath(
                Path(folder, self.random.choice(["", ".git"]), f"{THEIRS}.json"), self.project.root
            )
            # Old, since only old files are taken for debris.
            os.utime(self.project.write(name, name), (0, 0))
            self._theirs.add(name)

    def weed(self):
        """Take the files out again, so that folders are swapped whole once more."""
        self._assert_nothing_is_lost()
        while self._theirs:
            path = Path(os.path.abspath(self.project / self._theirs.pop()))
            path.unlink()
            while path.parent.name in (".git", ".staging", "tmp") and path.parent != self.temporary:
                if os.listdir(path := path.parent):
                    break
                path.rmdir()

    def edit_during_a_job(self):
        """Save an input after a job has read it. That same build must still end with the right bytes."""
        task = self.random.choice(list(READ_BY))
        key, marks = self.random.choice(READ_BY[task]), Path(tempfile.mkdtemp(dir=self.folder))
        env = self._environment(self.state) | {"PAUSE": task, "MARKS": str(marks)}
        process = self.project.start("doit", "-a", task, env=env)
        wait_until(lambda: (marks / "read").exists() or process.poll() is not None)
        self.edit((key,))
        (marks / "saved").touch()
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, output
        prefix = task.replace(":", "/")
        assert part(self._ours(), prefix) == part(self._clean_build(self.state), prefix), output
        shutil.rmtree(marks)

    def kill(self):
        """Edit, and kill the build that follows. Says whether the kill arrived in time."""
        project, old = self.project, self._ours()
        self.edit(("body", "head", "dtype", "shard_size", "code", "config", "data", "table"))
        overridden = self.override() if self.random.random() < 0.3 else {}
        how = self.random.choice(["SIGKILL", "SIGKILL", "SIGINT", "SIGTERM"])
        env = self._environment(self.state)
        if at_a_step := self.random.random() < 0.6:
            env |= {"KILL_AT": str(self.random.randint(1, 60)), "KILL_WITH": how}
        process = project.start("doit", *self._arguments(overridden), env=env)
        delay = self.random.uniform(0, 0.1)
        if not at_a_step:
            while process.poll() is None and not any((project / "artifacts/.staging").glob(".tmp-*")):
                time.sleep(0.002)
            time.sleep(delay)
            process.send_signal(getattr(signal, how))
        output = process.communicate(timeout=300)[0]

        assert "Traceback" not in output, output
        self._assert_nothing_is_lost()
        assert_manifests_are_true(project)
        now, new = self._ours(), self._clean_build(self.state | overridden)
        for prefix in (
            "net/half",
            "net/bins",
            "net/tool",
            "net/joined",
            "net/sparse",
            "model/half",
            "reader/weights",
            "reader/tool",
        ):
            versions = (part(old, prefix), part(new, prefix))
            if prefix == "net/bins" and any("net/bins/" in name for name in self._theirs):
                # Beside the user's files, ours are replaced one by one. Some may be missing, none mixed.
                assert any(part(now, prefix).items() <= each.items() for each in versions)
            else:
                assert part(now, prefix) in versions, prefix
        self.counts[how if process.returncode else "kill came too late"] += 1
        self.build({})
        return bool(process.returncode)

    def build(self, overridden):
        project, state = self.project, self.state | overridden
        before, written = self._ours(), project.written()
        run = project.doit(*self._arguments(overridden), env=self._environment(state))
        after, rewritten = self._ours(), project.written()
        self._assert_nothing_is_lost()
        assert after == self._clean_build(state), run.output
        # Python's tempfile probes its folder with a file of these four bytes, and a kill can come between.
        left = [path for path in self.temporary.iterdir() if path.is_dir() or path.read_bytes() != b"blat"]
        theirs = [Path(os.path.abspath(project / name)) for name in self._theirs]
        left = [
            path
            for path in (*left, *debris(project))
            if not any(each.is_relative_to(path) for each in theirs)
        ]
        assert not left, run.output
        for task, keys in DECIDED_BY.items():
            result = (task, *(state[key] for key in keys))
            assert run.outcomes.get(task) != "built" or result not in self._built, (
                f"built twice: {run.output}"
            )
            if run.outcomes.get(task) == "built":
                self._built.add(result)
            prefix = task.replace(":", "/")
            if part(before, prefix) == part(after, prefix) and not any(".staging" in name for name in before):
                assert part(written, prefix) == part(rewritten, prefix), f"rewritten: {run.output}"
        self.counts.update(f"artifacts {outcome}" for outcome in run.outcomes.values())

    def _ours(self):
        return {name: data for name, data in self.project.artifacts().items() if THEIRS not in name}

    def _assert_nothing_is_lost(self):
        for name in self._theirs:
            assert Path(os.path.abspath(self.project / name)).read_text() == name
        self.counts["most files of the user's"] = max(
            self.counts["most files of the user's"], len(self._theirs)
        )

    def _environment(self, state):
        return {"LABEL": state["label"], "TMPDIR": str(self.temporary)}

    def _arguments(self, overridden):
        parallel = ["-n", "2"] if self.random.random() < 0.3 else []
        return [*parallel, *(f"{OVERRIDES[key]}={value or 'null'}" for key, value in overridden.items())]

    def _clean_build(self, state):
        """What a new project with these inputs builds. Each recipe's result is made once per state."""
        result = {}
        others = CHOICES.keys() - {*MODEL_STATE, *READER_STATE, "comment", "unread"}
        for recipe, keys in (("model", MODEL_STATE), ("reader", READER_STATE), ("net", others)):
            inputs = (recipe, *(state[key] for key in sorted(keys)))
            if inputs not in self._clean_builds:
                project = Project(self.folder / "clean")
                write_inputs(project, state, set(CHOICES))
                project.doit(recipe, "project.cache.remote=null", env={"LABEL": state["label"]})
                self._clean_builds[inputs] = project.artifacts()
                shutil.rmtree(project.root)
            result |= self._clean_builds[inputs]
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Kept if a step fails, to be looked at.
    folder = tempfile.mkdtemp(prefix="weightsmith-history-")
    for name, count in sorted(History(folder, arguments.seed).run(arguments.steps, arguments.kills).items()):
        print(f"{count:6}  {name}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
