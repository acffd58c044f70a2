"""Removes the noise of small batches from a plain model's gradient (SVRG; Johnson and Zhang, 2013).

Each batch is also run at two fixed sets of weights. The older one's gradient over the whole data
is known, so its error on this batch is too, and is subtracted from every draw's. The newer one
collects its own whole gradient, and takes over when the epoch ends.
"""

from torch import Tensor

ANCHORS = 2


class Anchors:
    """`weights` and `gradients` are (members, draws + ANCHORS, size), with the anchors last."""

    def __init__(self, weights: Tensor, gradients: Tensor) -> None:
        self._drawn, self._older, self._newer = weights.tensor_split([-2, -1], dim=1)
        self._pulls, self._older_pull, self._newer_pull = gradients.tensor_split([-2, -1], dim=1)
        self._mean_pull = self._older_pull.clone()
        self._trust = weights.new_zeros(())

    def tensors(self) -> list[Tensor]:
        """What it carries from step to step, besides the weights."""
        return [self._newer_pull, self._mean_pull, self._trust]

    def correct(self) -> None:
        self._pulls.addcmul_(self._mean_pull - self._older_pull, self._trust)
        self._older_pull.zero_()

    def renew(self, batches: int, trusted: bool) -> None:
        """Between epochs. While the search still leaps, an anchor is too far off to be trusted."""
        self._older.copy_(self._newer)
        self._mean_pull.copy_(self._newer_pull / batches)
        self._newer.copy_(self._drawn.mean(1, keepdim=True))
        self._newer_pull.zero_()
        self._trust.fill_(float(trusted))
