"""Turns arrays, Datasets and DataLoaders into checked batches on the model's device.

Start with `batches.py` for one batch, and then `sources.py` for a whole data set. `ragged.py` reads
what a collate function makes, and `order.py` settles which row is which. `folds.py` holds rows out.
"""
