"""The reduction with the matrix in registers, in Gluon.

A team of programs holds it in `resident.py`, and a single program the last rows in `solo.py`.
"""
