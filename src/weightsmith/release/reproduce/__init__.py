"""Building a release again, and comparing the bytes.

plans.py turns the recorded recipes into plans, rebuild.py builds them in a scratch project, and comparison.py
compares each rebuilt artifact with the released one.
"""
