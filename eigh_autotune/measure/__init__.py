"""Times and judges solvers on generated matrices.

The search, the proof and the benchmark all measure through here.
"""
