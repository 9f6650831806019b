"""A project in which one artifact fails, and what tests of its summary and its report share."""

import json

from tests.checkpoint_files import save_checkpoint

# `small` fails its check, and `bins` is made from it.
ARTIFACTS = {
    "half": {"format": "torch", "dtype": "float16"},
    "small": {"format": "torch", "check": {"max_size": 10}},
    "bins": {"format": "bins", "from": "small"},
    "last": {"format": "safetensors"},
}
FIXED = "net.artifacts.small.check.max_size=1MB"


def fill(project, artifacts=ARTIFACTS, **keys):
    save_checkpoint(project / "net.ckpt")
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts} | keys)
    return project


def summary_of(project, name="run.json"):
    """The JSON, with its tasks by name."""
    summary = json.loads((project / name).read_bytes())
    return summary | {"tasks": {task["task"]: task for task in summary["tasks"]}}


def outcomes_of(summary):
    return {name: task["outcome"] for name, task in summary["tasks"].items()}
