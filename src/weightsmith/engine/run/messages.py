"""What doit's process and a worker say to each other, over a pipe."""

import faulthandler
import os
from typing import IO, Any

import msgspec

from weightsmith.engine.facts import Facts
from weightsmith.engine.run.execute import JobOutput

_LENGTH_SIZE = 8


class Progress(msgspec.Struct, tag=True):
    stage: str


class Done(msgspec.Struct, tag=True):
    output: JobOutput
    # Whether the loaded model is fit for another job.
    reusable: bool


class Failed(msgspec.Struct, tag=True):
    message: str
    found: Facts


Reply = Progress | Done | Failed


def take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """A worker's ends. They move aside, so that model code can print and read its stdin without harm."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    return requests, replies


def send(pipe: IO[bytes], message: object) -> None:
    body = msgspec.msgpack.encode(message)
    pipe.write(len(body).to_bytes(_LENGTH_SIZE) + body)
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Any:
    """The next message, or None if the other side has gone."""
    head = pipe.read(_LENGTH_SIZE)
    body = pipe.read(length := int.from_bytes(head))
    return msgspec.msgpack.decode(body, type=kind) if body and len(body) == length else None
