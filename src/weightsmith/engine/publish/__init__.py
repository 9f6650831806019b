"""Making checked files an artifact.

manifest.py writes and reads manifests, guard.py refuses names that would overwrite an input or another
artifact, and folder.py moves the files into the artifacts folder.
"""
