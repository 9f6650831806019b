"""Watching one call of a model to learn how it computes.

control_flow.py, rng.py and float16.py each answer one question. They follow values with
models/value_flow.py, and know the running module from module_calls.py.
"""
