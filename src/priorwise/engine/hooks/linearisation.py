"""Turns trained points into a linearised Gaussian around them, once training has ended."""

import dataclasses

import torch

from priorwise.curvature import linearise, prior_of
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.loop import Hook, Loop
from priorwise.engine.objective import Objective
from priorwise.errors import ObjectiveError
from priorwise.models.replica import replicate
from priorwise.objective.block import Block
from priorwise.posterior.contents import Contents


class Linearisation(Hook):
    """Replaces the blocks of the groups that are `linearised` by one block of that family.

    Its prior is the penalty's curvature. The factor and the loss's parameters are the fit's.
    """

    def start(self, loop: Loop) -> None:
        """Refuses, before any training, a penalty that gives no Gaussian."""
        weights = loop.job.info.weights
        for objective in loop.job.objectives:
            if not objective.factor:
                raise ObjectiveError(
                    "With factor=0 a linearised Gaussian has no spread. Give a factor above 0, "
                    "or use family='dirac'."
                )
        for objective in loop.job.distinct_priors:
            groups = _linearised(objective)
            means = [torch.cat([weights[s.name].flatten() for s in g.sites]) for g in groups]
            prior_of([(g.penalty, g.sites, mu) for g, mu in zip(groups, means, strict=True)])

    def finalise(self, loop: Loop, index: int, contents: Contents) -> Contents:
        if contents.record.ending in ("diverged", "failed"):  # the data or the weights are at fault
            return contents
        objective = loop.job.objectives[index]
        family = _linearised(objective)[0].linearised
        assert family is not None
        members = [self.block(loop, objective, contents, m) for m in range(contents.members or 1)]
        pairs = zip(objective.groups, contents.blocks, strict=True)
        points = [q for group, q in pairs if not group.linearised]
        block = family.stacked(members) if contents.members else members[0]
        return dataclasses.replace(contents, blocks=[block, *points])

    def block(self, loop: Loop, objective: Objective, contents: Contents, member: int) -> Block:
        """One member's linearised Gaussian."""
        blocks = [q.member(member) if q.members else q for q in contents.blocks]
        weights = {name: each[member] for name, each in contents.member_buffers.items()}
        weights |= {name: mu for q in blocks for name, mu in q.split(q.mu).items()}
        pairs = [(g, q) for g, q in zip(objective.groups, blocks, strict=True) if g.linearised]
        prior = prior_of([(g.penalty, g.sites, q.mu) for g, q in pairs])
        processes = loop.job.run.processes
        block = linearise(
            replicate(contents.model, weights),
            [site for group, _ in pairs for site in group.sites],
            contents.loss,
            contents.learned,
            loop.job.data.training,
            prior,
            contents.record.factor,
            pairs[0][0].linearised,
            member=member,
            gather=processes.gather if processes.splits_data else None,
        )
        # A 16-bit model holds only a rounded copy of the means.
        return dataclasses.replace(block, mu=torch.cat([q.mu for _, q in pairs]))


def _linearised(objective: Objective) -> list[ParameterGroup]:
    return [group for group in objective.groups if group.linearised]
