"""From a `Problem` to an executor that has been proven on this machine.

`select.py` remembers the answer; on a miss it looks a plan up, or has one tuned.
"""
