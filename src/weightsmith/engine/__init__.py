"""Deciding what is stale, building it, and publishing it.

builder.py runs a command's jobs, and build.py takes one artifact from its plan to its published files. On the
way it opens the job's inputs (inputs.py, sources/), asks what is stale (staleness/, records.py, cache.py),
has the job run (run/, cluster/) and moves the result into place (publish/). project/ makes the plans, and
convert.py writes one artifact without a project. results.py and phrases.py put what has happened into words.
"""
