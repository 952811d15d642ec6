"""Eigenvectors, on tensor cores.

The merges' factors are multiplied, and then the reduction's reflectors applied in panels.
"""
