"""What a search found, as JSON files.

`format.py` is the file format, and `store.py` the folders in which plans are found and saved.
"""
