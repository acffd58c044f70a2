"""Standardises real inputs and targets, so that a default fit does not depend on their units.

Start at `stage.with_units`. `inputs` and `targets` find by running the model what may be
standardised and how that folds into its weights, and `statistics` measures the data. `counts`
moves the prior to targets that cannot be standardised.

The units fold into a first or last layer that is dense, convolutional or recurrent. They cannot if
an input also feeds a residual connection, if a padded convolution reads data with a large offset,
if a norm or a softplus follows the last layer, if the model predicts its noise, or if only float64
can tell the values apart. Data that are near standard, with an sd between 1/3 and 3 and a mean
within 3 of 0, are then left as they are. A linear model's side with no bias is scaled, and not
shifted. Weights that already predict the data are carried into the new units.
"""
