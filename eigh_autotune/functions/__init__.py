"""Functions of symmetric matrices, Q f(w) Q', with derivatives that are right at repeated eigenvalues.

`matrix.py` has the public functions, `scalars.py` each f and its divided differences, and `spectral.py` autograd.
"""
