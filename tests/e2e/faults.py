"""Faults that a dodo.py brings on itself, so that they strike at a chosen moment."""

import json

from blake3 import blake3

# With KILL_AT=N, doit is killed just before its Nth rename or removal under KILL_UNDER.
KILL_SWITCH = """
import itertools, os, signal, sys

def _kill_switch(event, arguments, count=itertools.count(1)):
    if event in ("os.rename", "os.remove", "os.rmdir", "ctypes.dlsym") and "KILL_AT" in os.environ:
        if event == "ctypes.dlsym" or os.environ.get("KILL_UNDER", "") in str(arguments[:2]):
            if next(count) == int(os.environ["KILL_AT"]):
                os.kill(os.getpid(), getattr(signal, os.environ.get("KILL_WITH", "SIGKILL")))

sys.addaudithook(_kill_switch)
"""


def assert_manifests_are_true(project):
    for manifest in (project / "artifacts").glob("[!.]*/*.manifest.json"):
        for file in json.loads(manifest.read_text())["files"]:
            assert blake3((manifest.parent / file["path"]).read_bytes()).hexdigest() == file["blake3"], file


def part(artifacts, prefix):
    """The files of one artifact, without its manifest."""
    return {
        name: data for name, data in artifacts.items() if name.startswith(prefix) and ".manifest" not in name
    }


def debris(project):
    return [path for pattern in (".tmp-*", ".staging") for path in project.root.rglob(pattern)]
