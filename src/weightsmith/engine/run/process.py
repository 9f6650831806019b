"""A worker process, from both ends: `WorkerProcess` in the command, and `serve` in the worker.

The user's code runs only in workers, so that nothing in it can take the command down. Builds, `bench` and
`tune` each have their own requests and replies. Progress, failure and death are the same for all of them.
"""

import contextlib
import faulthandler
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NoReturn

from weightsmith.engine.run.crashes import describe_crash
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.messages import Advice, Counted, Failed, FailureCause, Progress, receive, send
from weightsmith.engine.run.temporary import make_temporary, remove_temporary
from weightsmith.errors import WeightsmithError
from weightsmith.memory import available_memory, collect_seldom
from weightsmith.processes import THREAD_VARIABLES, GuardedProcess, ProcessError, describe_exit, with_threads
from weightsmith.progress import current_listener, listening
from weightsmith.text import format_size
from weightsmith.toolchains.toolchain import CRASH_SIGNALS
from weightsmith.tracking.facts import Facts

_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")
# What a worker's environment holds that the command's may not.
OUR_VARIABLES = (
    *THREAD_VARIABLES,
    *_TEMPORARY_VARIABLES,
    *("PYTHONHASHSEED", "PYTHONUNBUFFERED", "PYTHONIOENCODING"),
)

# In a worker, sends a message to the command.
SendReply = Callable[[object], None]


class JobFailedError(WeightsmithError):
    """A worker has reported that its job failed. The fields are those of `Failed`."""

    def __init__(self, message: str, found: Facts, cause: FailureCause) -> None:
        super().__init__(message)
        self.found = found
        self.cause = cause


def worker_environment(request: JobRequest, threads: int) -> dict[str, str]:
    """The environment for a worker that runs this request's model on `threads` threads."""
    environment = with_threads(os.environ, threads) | request.caches
    environment["PYTHONHASHSEED"] = request.hash_seed
    environment["PYTHONUNBUFFERED"] = "1"
    environment["PYTHONIOENCODING"] = "utf-8"
    return environment


class WorkerProcess:
    """A running worker with a temporary folder of its own. It serves one request at a time."""

    def __init__(self, module: str, environment: Mapping[str, str], log: str, notes: Path | None) -> None:
        """Start `module`, which must call `serve`. It prints to `log`. For `notes`, see temporary.py."""
        self._notes = notes
        self._log = log
        self._temporary = make_temporary(notes)
        with open(log, "ab") as output:
            self._child = GuardedProcess(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env={**environment, **dict.fromkeys(_TEMPORARY_VARIABLES, str(self._temporary))},
            )
        assert self._child.process.stdin and self._child.process.stdout
        self._requests = self._child.process.stdin
        self._replies = self._child.process.stdout
        # If it dies, processes that it forked would hold the pipe open: this ends them too.
        threading.Thread(target=self._child.wait, daemon=True).start()
        self._timer: threading.Timer | None = None
        self._has_timed_out = False

    @property
    def is_alive(self) -> bool:
        """False once the process has ended, for whatever reason."""
        return self._child.process.poll() is None

    def ask(
        self,
        request: object,
        reply_type: Any,
        progress: Callable[[str], None],
        memory: int = 0,
        log: str = "",
    ) -> Iterator[Any]:
        """Send a request, and yield the replies of `reply_type`. Stop reading at the request's last one.

        `progress` is told the worker's stages, and this thread's listener what the worker counts.
        Raises JobFailedError if the worker reports a failure, and ProcessError if it dies. `memory` is what
        the request is expected to take, for the message if the system kills the worker. `log` is where
        the request has the worker print, if that is not where it started to.
        """
        # If the worker has died already, the missing reply shows that.
        with contextlib.suppress(OSError):
            send(self._requests, request)
        stage = "starting"
        advice = ""
        while (
            reply := receive(self._replies, reply_type | Progress | Advice | Counted | Failed)
        ) is not None:
            if isinstance(reply, Failed):
                raise JobFailedError(reply.message, reply.found, reply.cause)
            if isinstance(reply, Progress):
                stage = reply.stage
                progress(stage)
            elif isinstance(reply, Advice):
                advice = reply.text
            elif isinstance(reply, Counted):
                current_listener()(reply.share)
            else:
                yield reply
        if self._has_timed_out:
            raise TimeoutError
        status = self._child.wait()
        message = f"the worker process {describe_exit(status)} while {stage}"
        # On Windows, faulthandler ends a process that aborts with status 3.
        if -status in CRASH_SIGNALS or (os.name == "nt" and status == 3):
            message += describe_crash(Path(log or self._log), advice)
        elif os.name == "posix" and status == -signal.SIGKILL:
            message += _describe_lack_of_memory(memory)
        raise ProcessError(message, status)

    def set_deadline(self, deadline: float) -> None:
        """End the worker at this value of `time.monotonic`. `ask` then raises TimeoutError."""

        def time_out() -> None:
            self._has_timed_out = True
            self._child.kill()

        self._timer = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), time_out)
        self._timer.daemon = True
        self._timer.start()

    def kill(self) -> None:
        """End the worker and all that it has started. Another thread may be waiting in `ask`."""
        if self._timer:
            self._timer.cancel()
        self._child.kill()
        remove_temporary(self._temporary, self._notes)

    def close(self) -> None:
        """End the worker, and close its pipes. No thread may be waiting in `ask`."""
        self.kill()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()


def _describe_lack_of_memory(memory: int) -> str:
    message = ". That is what the system does when it runs out of memory. "
    if memory:
        message += f"A job with this model takes up to about {format_size(memory)}, and "
    return (
        f"{message}{format_size(available_memory())} is free now. "
        "Close other programs, run fewer jobs at once, or give the inputs smaller sizes."
    )


def serve(request_type: Any, handle: Callable[[Any, SendReply], object]) -> NoReturn:
    """A worker's main loop. `handle` may send replies on its way, and returns each request's last one."""
    collect_seldom()
    requests, replies = _take_pipes()
    waiting: queue.SimpleQueue[object] = queue.SimpleQueue()
    # Counters report from any thread.
    sending = threading.Lock()

    def listen() -> None:
        while request := receive(requests, request_type):
            waiting.put(request)
        # Whoever started us has gone, perhaps in the middle of a job.
        os._exit(0)

    def send_reply(reply: object) -> None:
        with sending:
            send(replies, reply)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        with listening(lambda share: send_reply(Counted(share))):
            last_reply = handle(waiting.get(), send_reply)
        # The command may read the log, or end this process, as soon as it has the reply.
        sys.stdout.flush()
        sys.stderr.flush()
        send_reply(last_reply)


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the pipes off stdin and stdout, so that model code can print and read its stdin without harm."""
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    return requests, replies
