"""Triton and Gluon kernels. They know nothing of plans, and are imported only when one is about to run."""
