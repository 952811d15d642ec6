"""`eigh_many`, in `many.py`.

`chunks.py` cuts a list into batches, `padding.py` joins nearby sizes, and `local.py` solves them on one process.
"""
