"""Finds what the user's code depends on, by tracking what it reads while it runs.

hooks/          report each file, folder, module and variable that is read, as an event
startup/        installs the hooks in child Pythons, and programs.py starts commands so that it does
tracker.py      keeps a worker's events, and knows which of them count for the present job
event_facts.py  turns those events into facts
facts.py        the kinds of facts, and the Observer that looks up their present values
path_names.py   how a fact names a path, so that the name holds in a copy of the project
modules.py      where a module comes from, and a package's version, without importing it
"""
