"""Finding the fastest accurate solver for a problem. Only `search` and `space` import Optuna."""


class SearchError(RuntimeError):
    """A search ended with no candidate that it could recommend."""


class TooSlowError(SearchError):
    """One matrix takes so long that the budget of a first use allows no search."""
