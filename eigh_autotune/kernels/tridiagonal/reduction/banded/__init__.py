"""Tridiagonalisation in two stages, for matrices so large that reading one for each row would take too long.

`panel.py` and `trailing.py` bring it to a band on tensor cores, and `chase.py` takes the band to a tridiagonal matrix.
"""
