"""Comparing an artifact with the source model, for every format.

outputs.py runs the comparison as plan.py's `CheckPlan` says. inputs.py, cases.py and samples.py choose what
is run. compare.py, classes.py, measures.py and logits.py measure the differences, and verdicts.py judges
them. The other modules each look for one way in which an artifact can be wrong although its outputs agree.
"""
