"""The machinery behind `fit` and `sweep`. Read `training/fit.py` first, which calls it in order:

- `options` checks the arguments, and `run` settles the seed and the processes, and reads the data;
- `objective` binds a loss, penalties, families and a factor to the model, in parameter `groups`;
- `schedules` chooses the batches, the step sizes and the starting scales, and `adapters` has
  LoRA's defaults for both stages;
- `step` takes one step, through a runner from `models` and the optimiser in `update`;
- `loop` runs the epochs, and calls the `hooks`, which hold all that only some fits need.
"""
