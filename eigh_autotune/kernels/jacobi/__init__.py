"""Jacobi's method in one launch, for tiny matrices.

A matrix lies in one thread or in a tile of lanes; both apply the same rotation.
"""
