"""Measures the public functions against the fastest library routine."""
