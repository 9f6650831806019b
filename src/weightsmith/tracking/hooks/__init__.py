"""Hooks that report what Python code reads: files, folders, modules and variables.

A command's programs load this folder by itself, perhaps in a Python that has no Weightsmith. So it imports
only the standard library and, by relative names, its own modules. It runs on Python 3.9 and later.
"""
