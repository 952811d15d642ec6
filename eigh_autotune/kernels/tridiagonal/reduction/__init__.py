"""Householder reduction to tridiagonal form, from the last row up.

`handover.py` streams rows from memory until the rest fits `on_chip/`, or takes a large matrix through `banded/`.
"""
