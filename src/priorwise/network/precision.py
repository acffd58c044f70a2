"""Keeps a caller's autocast away from weights that change in place."""

import torch


def own_precision(device: torch.device) -> torch.autocast:
    """Autocast would go on using its cast of the first draw. A model may still use it inside."""
    return torch.autocast(device.type, enabled=False, cache_enabled=False)
