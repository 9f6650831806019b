"""Facts: all that decides a result, as text."""

from weightsmith.storage.digests import digest_variable
from weightsmith.storage.libraries import library_version

# Things that decide a result, as text by `KIND:NAME`. None is absence. staleness/reasons.py lists the kinds.
Facts = dict[str, str | None]
# The facts that need every tensor read. The rest find the cache's entries first.
CONTENT_FACTS = ("tensors:used", "tensors:source")


def ambient_fact(key: str) -> str | None:
    kind, _, name = key.partition(":")
    return digest_variable(name) if kind == "env" else library_version(name)
