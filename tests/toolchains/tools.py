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


def fragile():
    print("some chatter at the start", file=sys.stderr)

    def run(how):
        print("[kernel.cpp:12] the axis is too long", file=sys.stderr)
        if how == "abort":
            os.abort()
        raise RuntimeError("status 0x12")

    return run


def short_only():
    def run(inputs):
        if inputs["x"].size > 50:
            os.kill(os.getpid(), 11)
        return inputs["x"]

    return run


def refuse_tanh(source):
    import torch

    for node in torch.export.load(source).graph.nodes:
        if "tanh" in node.name:
            raise ValueError("No tanh. This may occur when ")
