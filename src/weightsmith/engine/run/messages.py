"""What a worker process tells the command that started it, and how messages travel over a pipe."""

import signal
import sys
from typing import IO, Any, Literal

import msgspec

from weightsmith.engine.results import CheckFailedError, failure_log, failure_message
from weightsmith.engine.run.execute import JobOutput
from weightsmith.processes import ProcessError
from weightsmith.progress import Share
from weightsmith.tracking.facts import Facts

# Each message is preceded by its length, in this many bytes.
_LENGTH_SIZE = 8

# What an exception's type says about a failure, in a form that can be sent to another process:
#   check          The artifact was written, and failed a check.
#   terminated     One of the job's processes got SIGTERM, so the job itself may be fine.
#   missing_input  A file or module was not found, or a program failed, perhaps for lack of one.
FailureCause = Literal["check", "terminated", "missing_input", "other"]


class Progress(msgspec.Struct, tag=True):
    """The worker has reached a new stage, such as `exporting`."""

    stage: str


class Advice(msgspec.Struct, tag=True):
    """What the user can try if the worker crashes in this job. By then it can't be asked any more."""

    text: str


class Counted(msgspec.Struct, tag=True):
    """How far the worker's stage has come. None once nothing is being counted."""

    share: Share | None


class Done(msgspec.Struct, tag=True):
    """A build's job has succeeded."""

    output: JobOutput
    # Whether the loaded model is fit for another job.
    reusable: bool


class Failed(msgspec.Struct, tag=True):
    """The request has failed. The traceback is in the worker's log."""

    message: str
    # What the job had read, or looked for, by then.
    found: Facts
    cause: FailureCause = "other"


def report_failure(error: BaseException, found: Facts) -> Failed:
    """In a worker, write an error's traceback to the log, and return the reply for it."""
    print(failure_log(error), end="", file=sys.stderr)
    return Failed(failure_message(error), found, failure_cause(error))


def failure_cause(error: BaseException) -> FailureCause:
    """Classify an error by its type, or by that of an error which it rewords."""
    if isinstance(error, CheckFailedError):
        return "check"
    if isinstance(error, ProcessError):
        if error.status == -signal.SIGTERM:
            return "terminated"
        if error.status > 0:
            return "missing_input"
    if isinstance(error, FileNotFoundError | ModuleNotFoundError):
        return "missing_input"
    if error.__context__ is not None:
        return failure_cause(error.__context__)
    return "other"


def send(pipe: IO[bytes], message: object) -> None:
    """Write one message, and flush the pipe."""
    body = msgspec.msgpack.encode(message)
    pipe.write(len(body).to_bytes(_LENGTH_SIZE) + body)
    pipe.flush()


def receive(pipe: IO[bytes], message_type: Any) -> Any:
    """The next message, or None if the other side has gone."""
    length = int.from_bytes(pipe.read(_LENGTH_SIZE))
    body = pipe.read(length)
    if not body or len(body) < length:
        return None
    return msgspec.msgpack.decode(body, type=message_type)
