"""Making a release from artifacts that are up to date.

selection.py chooses the artifacts, and release.py copies them into a staging folder while machine_paths.py
screens their bytes. licenses.py places the sources' licences, documents.py writes the files at the top, and
publish.py moves the result into place.
"""
