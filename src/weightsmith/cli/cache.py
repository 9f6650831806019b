"""`weightsmith cache`: show, prune or push the cache of earlier results."""

import argparse

from weightsmith.engine.cache import Cache
from weightsmith.engine.cache_push import push_artifacts
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import project_lock
from weightsmith.errors import WeightsmithError
from weightsmith.storage.urls import redact
from weightsmith.tasks.embedded import open_project
from weightsmith.text import counted, format_size, parse_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=["info", "prune", "push"],
        help="push copies the artifacts that are up to date to the shared cache, and mends corrupt copies",
    )
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[], help="see below")
    parser.add_argument(
        "--max-size", metavar="SIZE", help="prune to this size, not the limit; 0 empties the cache"
    )


def run(arguments: argparse.Namespace) -> int:
    """Push, prune or show the cache. Pruning also shows what is left."""
    project = open_project(arguments.overrides)
    if arguments.action == "push":
        print(push_artifacts(project))
        return 0
    cache = Cache(project)
    if arguments.action == "prune":
        _prune(project, cache, _size_limit(project, arguments.max_size))
    _print_info(project, cache)
    return 0


def _size_limit(project: Project, max_size: str | None) -> int:
    if max_size is None:
        return project.settings.project.cache.max_size
    try:
        return parse_size(max_size)
    except ValueError as error:
        raise WeightsmithError(f"--max-size: {error}") from None


def _prune(project: Project, cache: Cache, limit: int) -> None:
    with project_lock(project.root):
        before = cache.usage()
        cache.prune(limit)
    after = cache.usage()
    results = counted(before.entries - after.entries, "result")
    print(f"removed  {results}, {format_size(before.size - after.size)}")


def _print_info(project: Project, cache: Cache) -> None:
    settings = project.settings.project.cache
    usage = cache.usage()
    print(f"folder   {settings.dir}")
    print(f"holds    {counted(usage.entries, 'result')} in {counted(usage.files, 'file')}")
    print(f"size     {format_size(usage.size)} of at most {format_size(settings.max_size)}")
    if usage.shared_size:
        print(f"linked   {format_size(usage.shared_size)} more, which are the artifacts' own files")
    if settings.remote:
        line = f"shared   {redact(settings.remote)}"
        if not settings.push:
            line += " (read only)"
        print(line)
