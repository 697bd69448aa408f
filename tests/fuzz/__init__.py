"""Random programs, and random histories of a compiled step. `python -m fuzz --help`, in `tests`, runs any number.

A `Recipe` (recipes.py) is a tree of steps. A `Writer` (writer.py) turns it into Python source a line at a time, and
runs each line at once to learn its shapes and to judge its values (oracles.py). The steps are in steps.py and nests.py.
checks.py then runs the whole program in every way that must give the same answer.
"""
