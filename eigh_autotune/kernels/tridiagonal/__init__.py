"""The tridiagonal solver: conditioning, then `reduction/`, `values/` and `vectors/`.

The stages hand on the arrays of `batch.py`. Up to n = 64, `fused.py` does it all in one launch.
"""
