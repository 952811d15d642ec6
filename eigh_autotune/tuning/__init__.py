"""Finds the fastest accurate solver for a problem, on first use or ahead of time.

Only `search.py` and `space.py` import Optuna.
"""


class SearchError(RuntimeError):
    """A search ended with no candidate that it could recommend."""


class TooSlowError(SearchError):
    """One matrix takes so long that the budget of a first use allows no search."""
