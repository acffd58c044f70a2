"""The machinery of training."""
