"""From a list of launches to machine code on a device.

Only this folder uses private names of Triton.
"""
