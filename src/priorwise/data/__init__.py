"""Batches from arrays, Datasets and DataLoaders."""
