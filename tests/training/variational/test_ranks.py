"""Two real processes on loopback find what one does. Run as a script, this file is one rank."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import LinearProblem, blobs, flat
from torch import distributed, nn
from torch.distributions import Normal
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import priorwise as pw


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        return checkpoint(lambda x: self.second(self.first(x).tanh()), x, use_reentrant=False)


class Layered(nn.Module):
    """Has checkpoints both inside and around the layers that get sharded."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.blocks[0](self.first(x))
        return self.last(checkpoint(self.blocks[1], x, use_reentrant=False))


def spread(bnn, engine):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(bnn)
    if engine == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for module in [*getattr(bnn.model, "blocks", ()), bnn]:
            fully_shard(module)
    return bnn


def conjugate(engine, share, steps=400):
    problem = LinearProblem(correlation=0.0)
    bnn = pw.Variational(problem.model, penalty=pw.KL(Normal(0.0, problem.prior_sd)))
    run = spread(bnn, engine)
    optimiser = torch.optim.Adam(bnn.parameters(), 0.1, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: (1 - step / steps) ** 2)
    for _ in range(steps):
        optimiser.zero_grad()
        errors = (run(problem.x[share])[:, 0] - problem.y[share]) / problem.noise
        (errors.square().mean() / 2 + bnn.penalty() / problem.rows).backward()
        optimiser.step()
        schedule.step()
    return summary(bnn)


def layered(engine, share):
    torch.manual_seed(0)
    family = {"*.second.bias": pw.families.LowRank(1), "last": pw.families.Gaussian(max_sigma=0.1)}
    bnn = pw.Variational(Layered(), pretrained="*.first", family=family, factor=0.01)
    run, (x, y) = spread(bnn, engine), blobs(16)
    optimiser = torch.optim.SGD(bnn.parameters(), 0.001)  # unlike Adam, it shows a wrong scale
    for step in range(3):
        optimiser.zero_grad()
        early = bnn.penalty() if step == 1 else None
        loss = sum(cross_entropy(run(x[share]), y[share]) for _ in range(2))
        (loss + (bnn.penalty() if early is None else early) / len(x)).backward()
        optimiser.step()
    return summary(bnn)


def summary(bnn):
    posterior = bnn.posterior()
    outputs = posterior.predict(blobs(3)[0], mean_weights=True).outputs
    found = {"mean": flat(posterior.mean), "std": flat(posterior.std), "outputs": outputs}
    return found | {"penalty": bnn.penalty().detach()}


def one_rank(rank, folder):
    torch.set_num_threads(1)
    store, patience = (Path(folder) / "store").as_uri(), datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    results = {
        (job.__name__, engine): job(engine, slice(rank, None, 2))
        for job in (layered, conjugate)
        for engine in ("ddp", "fsdp")
    }
    torch.save(results, Path(folder) / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_ddp_and_fsdp_find_what_one_process_does(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=os.environ | own)
        for rank in range(2)
    ]
    try:
        alone = {job.__name__: job(None, slice(None)) for job in (layered, conjugate)}
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    problem = LinearProblem(correlation=0.0)
    for rank in range(2):
        for (job, engine), found in torch.load(tmp_path / f"{rank}.pt").items():
            torch.testing.assert_close(
                found, alone[job], rtol=1e-4, atol=1e-6, msg=lambda text, e=engine: f"{e}: {text}"
            )
            if job == "conjugate":
                assert ((found["mean"] - problem.mean) / problem.mean_field_sd).abs().max() < 0.4
                assert found["std"] == pytest.approx(problem.mean_field_sd, rel=0.25)


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2])
    os._exit(0)  # a native thread can abort the interpreter as it shuts down
