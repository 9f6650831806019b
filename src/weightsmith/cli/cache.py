"""weightsmith cache info | prune | push"""

import argparse

from weightsmith.engine.cache.cache import Cache
from weightsmith.engine.cache_push import push_artifacts
from weightsmith.engine.project.lock import exclusive
from weightsmith.errors import WeightsmithError
from weightsmith.storage.urls import redact
from weightsmith.tasks.embedded import open_project
from weightsmith.units import counted, format_size, parse_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=["info", "prune", "push"],
        help="push copies the artifacts that are up to date to the shared cache, and mends corrupt copies",
    )
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[])
    parser.add_argument(
        "--max-size", metavar="SIZE", help="prune to this size, not the limit; 0 empties the cache"
    )


def run(arguments: argparse.Namespace) -> int:
    project = open_project(arguments.overrides)
    if arguments.action == "push":
        print(push_artifacts(project))
        return 0
    settings, cache = project.settings.project.cache, Cache(project)
    if arguments.action == "prune":
        try:
            limit = settings.max_size if arguments.max_size is None else parse_size(arguments.max_size)
        except ValueError as error:
            raise WeightsmithError(f"--max-size: {error}") from None
        with exclusive(project.root):
            before = cache.usage()
            cache.prune(limit)
        after = cache.usage()
        results = counted(before.entries - after.entries, "result")
        print(f"removed  {results}, {format_size(before.size - after.size)}")
    usage = cache.usage()
    print(f"folder   {settings.dir}")
    print(f"holds    {counted(usage.entries, 'result')} in {counted(usage.files, 'file')}")
    print(f"size     {format_size(usage.size)} of at most {format_size(settings.max_size)}")
    if settings.remote:
        print(f"shared   {redact(settings.remote)}{'' if settings.push else ' (read only)'}")
    return 0
