"""A project's settings, plans, state and lock.

project.py composes recipes and keeps the results in state.py's files. planning.py makes a plan (plan.py) for
each artifact, with the versions from toolchains.py and the digest from own_code.py.
"""
