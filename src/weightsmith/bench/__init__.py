"""`weightsmith bench` and `weightsmith tune`. Nothing that is measured here enters a manifest or a key.

In the command's process, tune.py drives a search, process.py starts the worker and timings.py keeps results.
In the worker (worker.py), measure.py times artifacts with clock.py, and search.py tries candidates.
candidates.py ranks and prints those, and messages.py holds what the two processes send each other.
"""
