"""One fit across several processes, on torch.distributed.

Start at `choice.py`, which picks the step. `processes` has the collectives, and `data` cuts each
batch. `steps` spreads the batch or the members over the ranks, and `fsdp` the weights.
"""
