"""Runs one solver on one batch and answers for the result.

It cuts slices, prepares and checks what a library sees and gives, and solves failures again.
"""
