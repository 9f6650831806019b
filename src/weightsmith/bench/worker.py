"""The process that runs models for `bench` and `tune`. It serves one request."""

import os
import sys

from weightsmith.bench.messages import BenchRequest, Finished, Request
from weightsmith.engine.failures import failure_log, failure_message
from weightsmith.engine.run.messages import Failed, receive, send, take_pipes
from weightsmith.memory import collect_seldom


def main() -> None:
    collect_seldom()
    requests, replies = take_pipes()
    request: Request = receive(requests, Request)
    first = request.artifacts[0] if isinstance(request, BenchRequest) else request.plain
    os.chdir(first.root)
    sys.path[:0] = [os.path.abspath(folder) for folder in first.import_roots]
    try:
        if isinstance(request, BenchRequest):
            from weightsmith.bench.measure import bench

            bench(request, lambda reply: send(replies, reply))
        else:
            from weightsmith.bench.search import Searcher

            Searcher(request, lambda reply: send(replies, reply)).run()
        send(replies, Finished())
    except (Exception, SystemExit) as error:
        print(failure_log(error), end="", file=sys.stderr)
        send(replies, Failed(failure_message(error), {}))


if __name__ == "__main__":
    main()
