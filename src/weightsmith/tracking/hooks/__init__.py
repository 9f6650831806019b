"""Hooks that report what Python code reads: files, folders, modules and variables.

A command's programs load this folder by itself, perhaps in a Python that has no Weightsmith. So it imports
only the standard library and, by relative names, its own modules. It runs on Python 3.9 and later.

    files.py, imports.py, variables.py    the hooks, each with the events that it reports
    readers.py                            wraps the libraries that open files in native code
    journal.py                            installs the hooks in a child process, and passes on its events
    origins.py, callers.py                whose file it is, and on whose behalf it is read
    file_state.py                         what is at a path: its stamp, its digest, its companion files
    commands.py                           other programs' command lines, and a command's input folder
"""
