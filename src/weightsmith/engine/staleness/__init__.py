"""Deciding what is stale, and saying why.

dependencies.py collects the facts that a recipe declares, and tracked.py looks up those that only a run
shows. assessment.py compares them with earlier results, and reasons.py words the difference. status.py does
all that without building. context.py holds what the jobs of one command share, and components.py tells the
facts of each of a model's components apart. failures.py tells whether an artifact's last failure stands.
"""
