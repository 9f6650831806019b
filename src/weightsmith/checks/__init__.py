"""Comparing an artifact with the source model, for every format.

outputs.py runs the comparison as plan.py's `CheckPlan` says, graphs.py shares it among several graphs, and
precision.py chooses the types that it is run in. inputs.py chooses what is run, from sizes.py, samples.py and
steps.py, and cases.py records the source model's answers. control_flow.py, size_limits.py and sites.py add
the inputs that take the code another way, and scale_factors.py the sizes that a runtime rounds otherwise.

compare.py, classes.py, measures.py and logits.py measure the differences. verdicts.py and outliers.py judge
them, and hints.py explains a failure. The other modules each look for one way in which an artifact can be
wrong although its outputs agree. Only overflow.py runs before an artifact is written.
"""
