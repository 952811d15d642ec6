"""`eigh-tune bench`: the public functions beside the best library routine.

`suites.py` lists the cases, and `run.py` measures them.
"""
