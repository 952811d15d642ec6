"""Eigenvalues of tridiagonal matrices, by divide and conquer without deflation.

They leave the tables from which `vectors/` makes each merge's factor.
"""
