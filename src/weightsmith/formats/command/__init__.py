"""`format: command`: an artifact that an external program writes.

format.py runs the program, files.py stages its {input} and {output}, and loader.py opens the result with the
user's `load` function.
"""
