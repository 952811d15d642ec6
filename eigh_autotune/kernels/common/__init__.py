"""What the kernels of all solvers share.

Scalar arithmetic, fp32 products on tensor cores, and the parameters of a call.
"""
