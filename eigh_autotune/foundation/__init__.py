"""What every layer may use: settings, logging, threads, streams and torch's private names.

Nothing here knows of matrices, solvers or plans.
"""
