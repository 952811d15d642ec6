"""Triton and Gluon kernels, and the means to compile and launch them.

They know nothing of plans, and are imported only when one is about to run.
"""
