"""Turns arrays, Datasets and DataLoaders into checked batches on the model's device.

Start with `batches.py` for one batch, and then `sources.py` for a whole data set.
"""
