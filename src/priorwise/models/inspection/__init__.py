"""Answers "what is this model?" once, for `fit`, `sweep`, `Variational` and compression.

Start at `info.inspect_model`. It gathers what `trial` sees in one pass of the model, and what
`fan_in`, `padding` and `pretrained` read from the layers and their weights.
"""
