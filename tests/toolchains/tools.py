"""Functions for another Python to run."""

import os
import sys


def echo(**data):
    print("some chatter")
    return data


def surroundings():
    from importlib.util import find_spec

    return bool(find_spec("weightsmith")), os.environ["OPENVINO_TELEMETRY_OPTOUT"], hash("text")


def counter(start):
    seen = [start]

    def add(step):
        seen[0] += 10 // step
        return seen[0]

    return add


def crash():
    print("last words", file=sys.stderr)
    os.kill(os.getpid(), 9)


def incomplete():
    import no_such_runtime  # noqa: F401


def unsupported(words):
    raise NotImplementedError(*words)
