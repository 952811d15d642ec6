"""The fp32 work around a solve: products, the derivatives' middle factors, and Cholesky's method.

`tiles.py` says how they hold matrices.
"""
