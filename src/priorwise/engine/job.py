"""A `Job` holds what the stages before training decided, for the step, the loop and the hooks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from priorwise.data.sketch import Sketch, sketch
from priorwise.engine.objective import Objective
from priorwise.engine.run import Data, Run
from priorwise.engine.schedules import Schedule
from priorwise.models.inspection.info import ModelInfo
from priorwise.posterior.contents import Record


@dataclass(frozen=True)
class Job:
    """One posterior to train for each of `objectives`.

    A fit has one. A sweep's differ only in their factor and in the scale of their priors.
    """

    run: Run
    data: Data
    info: ModelInfo
    objectives: Sequence[Objective]
    schedule: Schedule

    @property
    def objective(self) -> Objective:
        """The first objective, which stands for all in whatever they share."""
        return self.objectives[0]

    @property
    def is_sweep(self) -> bool:
        """Whether the members are separate posteriors, so that one may diverge alone."""
        return len(self.objectives) > 1

    @property
    def member_factors(self) -> list[float]:
        """The starting factor of each member of the step."""
        return [each.factor for each in self.objectives] * (self.objective.members or 1)

    @property
    def distinct_priors(self) -> Sequence[Objective]:
        """The objectives, or only the first if all have the same priors."""
        differ = len({each.prior_scale for each in self.objectives}) > 1
        return self.objectives if differ else self.objectives[:1]

    @functools.cached_property
    def input_sketch(self) -> Sketch | None:
        """What the inputs are like, so that a file can tell this model by its behaviour."""
        return sketch(self.info.batch)

    def record(self, index: int) -> Record:
        """What one of the posteriors will say about how it was made."""
        objective, batch = self.objectives[index], self.info.batch
        return Record(
            penalty=objective.description,
            factor=objective.factor,
            rows=self.data.training.rows,
            epochs=self.schedule.budget.epochs,
            seed=self.run.seed,
            target_axes=batch.target.ndim,
            inputs=len(batch.args),
            batching=batch.batching,
            columns=self.data.columns,
            input_sketch=self.input_sketch,
            choices=self.run.choices,
        )
