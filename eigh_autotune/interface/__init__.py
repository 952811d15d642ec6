"""What callers see: torch's calling contract, lists, gradients, `patch`, `tune` and `explain`.

A call starts in `api.py`, and `operator.py` hands it to `dispatch` as a `Problem`.
"""
