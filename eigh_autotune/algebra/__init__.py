"""Steps on matrices and eigenpairs that the layers above share.

Products that no setting can change, room for results, and the measure and repair of orthogonality.
"""
