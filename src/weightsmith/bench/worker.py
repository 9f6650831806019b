"""What runs in the worker process of `bench` and `tune`. It is given one request, and tracks no reads."""

import os
import sys

from weightsmith.bench.messages import BenchRequest, Finished, Request
from weightsmith.engine.run.messages import Failed, report_failure
from weightsmith.engine.run.process import SendReply, serve


def _handle(request: Request, send_reply: SendReply) -> Finished | Failed:
    os.chdir(request.first_job.root)
    sys.path[:0] = [os.path.abspath(folder) for folder in request.first_job.import_roots]
    try:
        if isinstance(request, BenchRequest):
            from weightsmith.bench.measure import bench

            bench(request, send_reply)
        else:
            from weightsmith.bench.search import Searcher

            Searcher(request, send_reply).run()
    except (Exception, SystemExit) as error:
        return report_failure(error, found={})
    return Finished()


if __name__ == "__main__":
    serve(Request, _handle)
