"""Standardises real inputs and targets, so that a default fit does not depend on their units.

Start at `stage.with_units`. `inputs` and `targets` find by running the model what may be
standardised and how that folds into its weights, and `statistics` measures the data.
"""
