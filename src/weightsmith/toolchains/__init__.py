"""Running a runtime's own tools, in this Python or in another that has no Weightsmith.

toolchain.py starts server.py in that Python and calls functions there. installation.py tells what is
installed in it without starting it.
"""
