"""The work around a solve. In fp32 on a GPU it runs on our own kernels, once they are proven, and elsewhere on torch.

`base.py` says what a routine is, `launching.py` runs its kernels, and `operator.py` shows it to tracers and autograd.
"""
