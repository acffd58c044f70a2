"""The step, and `fit` around it."""
