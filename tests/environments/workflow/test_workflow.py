"""The workflow in docs/how-to/ci.md: actionlint accepts it, and its commands do what the page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.checkpoint_files import save_checkpoint
from tests.project import REPOSITORY, Project

PAGE = (REPOSITORY / "docs/how-to/ci.md").read_text()
[(FILE, WORKFLOW)] = re.findall(r"^```yaml file=(\.github/\S+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
STEPS = yaml.safe_load(WORKFLOW)["jobs"]["build"]["steps"]
# Stands in for `hf`, with a folder as the Hub, which adds files of its own to a download.
FAKE_HF = """\
#!/bin/bash -e
if [ "$1" = upload ]; then
  rm -rf "$HUB" && cp -r "$3" "$HUB"
else
  cp -r "$HUB" "$4" && mkdir -p "$4/.cache/huggingface" && touch "$4/.gitattributes" "$4/.cache/huggingface/a"
fi
"""


def lint(project, workflow):
    project.write(FILE, workflow)
    command = ["actionlint", "-no-color", "-shellcheck", shutil.which("shellcheck"), FILE]
    return subprocess.run(command, cwd=project.root, capture_output=True, text=True)


def test_actionlint_accepts_it(project):
    linted = lint(project, WORKFLOW)
    assert (linted.returncode, linted.stdout) == (0, "")


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("github.ref_type", "github.ref_kind", "ref_kind"),
        ('"$HUB_REPO"', "$HUB_REPO", "SC2086"),
        # It knows each action in this version, and so checks the inputs.
        ("lfs:", "lsf:", "lsf"),
        ("python-version:", "python:", '"python"'),
        ("restore-keys:", "restore-key:", "restore-key"),
        ("include-hidden-files:", "hidden-files:", "hidden-files"),
    ],
)
def test_actionlint_refuses_a_broken_one(project, right, wrong, complaint):
    linted = lint(project, WORKFLOW.replace(right, wrong))
    assert linted.returncode == 1 and complaint in linted.stdout


class Job:
    """One run of the workflow, in a fresh checkout that gets only the cached folder from earlier runs."""

    def __init__(self, folder, name, artifacts):
        self._folder = folder
        self._name = name
        self.project = Project(folder / name / "checkout")
        save_checkpoint(self.project / "net.ckpt")
        self.project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
        self.project.write(folder / "bin/hf", FAKE_HF).chmod(0o755)
        self._cached = self.project / inputs_of("actions/cache")["path"]
        if (folder / "cache").exists():
            shutil.copytree(folder / "cache", self._cached)

    def step(self, name):
        """Run a step as GitHub's runner does. Returns its exit status, its output and its summary."""
        [script] = [step["run"] for step in STEPS if step.get("name") == name]
        summary = self._folder / self._name / f"step_summary_{name}"
        summary.touch()
        path = [self._folder / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        env = os.environ | {
            "PATH": os.pathsep.join(map(str, path)),
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_REF_NAME": self._name,
            "RUNNER_TEMP": str(summary.parent),
            "HUB_REPO": "name/model",
            "HUB": str(self._folder / "hub"),
        }
        done = subprocess.run(
            ["bash", "-e", "-c", script], cwd=self.project.root, env=env, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr, summary.read_text()

    def save_cache(self):
        shutil.copytree(self._cached, self._folder / "cache", dirs_exist_ok=True)


def inputs_of(action):
    [inputs] = [step["with"] for step in STEPS if step.get("uses", "").startswith(action)]
    return inputs


def test_a_pull_request_that_fails_leaves_its_summary_report_and_logs(tmp_path):
    broken = {"format": "command", "file": "a", "run": ["ls", "{input}", "{output}"]}
    job = Job(tmp_path, "7", {"broken": broken, "half": {"format": "torch", "dtype": "float16"}})
    status, output, summary = job.step("Build")
    assert status == 1 and "## Weightsmith: failed" in summary and "1 failed, 1 built" in summary, output
    report, logs = (job.project / path for path in inputs_of("actions/upload-artifact")["path"].split())
    assert "net:broken" in report.read_text() and (logs / "net/broken.log").stat().st_size


def test_two_tags_are_released_compared_and_uploaded(tmp_path):
    half = {"half": {"format": "torch", "dtype": "float16"}}
    first = Job(tmp_path, "v1.0", half)
    for name in ("Build", "Release", "Upload"):
        status, output, _ = first.step(name)
        assert status == 0, output
    first.save_cache()

    second = Job(tmp_path, "v1.1", half | {"added": {"format": "safetensors"}})
    assert "1 built, 1 restored" in second.step("Build")[2]
    status, output, summary = second.step("Release")
    assert status == 0 and "releases/v1.1/" in summary, output
    status, output, _ = second.step("Compare")
    assert status == 0 and "added" in output and "error" not in output, output
    assert second.step("Upload")[0] == 0
    second.project.weightsmith("verify", tmp_path / "hub")
