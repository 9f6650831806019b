"""`weightsmith diff` for two releases.

- opening.py: telling a release from a model's folder, unpacking an archive, and verifying the files.
- compare.py: the report.
- checks.py: which changes of an artifact's check results are for the worse.
- text.py: the report for the terminal.
"""
