"""All that only some fits do, as `Hook`s of the loop. `choice.py` says which a job gets.

- `precise`: control variates, iterate averaging and an L-BFGS refinement, for shallow models.
- `automatic_factor` steers `factor="auto"` by the gap that `calibration` measures.
- `particles`: the paths and the batch norms of Langevin particles.
- `reporting`: the progress bar and the user's callbacks.
- `linearisation`: the linearised Gaussian around trained points.
- `evidence`: the evidence lower bound. `baseline`: whether the fit beats a constant.
- `checkpointing`, which tells jobs apart by their `fingerprint`.
"""
