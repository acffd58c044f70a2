"""One fit across several processes, on torch.distributed."""
