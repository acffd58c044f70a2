"""Writes what the users of a release hold, with the answers that it gave.

Run it once for each release, at the commit that is released, from the repository's root:

    PYTHONPATH=src:tests python tests/released/write_fixtures.py tests/released/0.4.0

Then add the version to RELEASES in fixtures.py. Never rewrite an earlier release's folder with
later code. Naming some kinds after the folder, such as `tables`, writes only those.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import joblib
import safetensors.torch
import torch
from released import jobs


def write_pickle(path, value):
    path.write_bytes(pickle.dumps(value))


def posteriors(folder):
    for name, (model, y, options) in jobs.POSTERIORS.items():
        posterior = jobs.fit(model(), y, **options)
        yield name, jobs.posterior_answers(posterior, y)
        posterior.save(folder / f"{name}.posterior")
        write_pickle(folder / f"{name}.pickle", posterior)


def half_way(job, folder):
    """Runs `job`, and leaves in `folder` the files that a crash in the middle would have left."""
    moments, replace = [], os.replace
    with tempfile.TemporaryDirectory() as scratch:

        def replace_and_look(*arguments, **options):
            replace(*arguments, **options)
            moments.append({path.name: path.read_bytes() for path in Path(scratch).iterdir()})

        with mock.patch("os.replace", replace_and_look):
            result = job(Path(scratch))
    for name, content in moments[len(moments) // 2].items():
        (folder / name).write_bytes(content)
    return result


def checkpoints(folder):
    for name, (_, y, _) in jobs.CHECKPOINTS.items():

        def job(scratch, name=name):
            path = scratch / f"{name}.checkpoint"
            return jobs.checkpointed(name, checkpoint=path, checkpoint_every=7)

        yield name, jobs.posterior_answers(half_way(job, folder), y)

    def sweep(scratch):
        return jobs.sweep(checkpoint=scratch / "sweep.checkpoint", checkpoint_every=7)

    yield "sweep", jobs.sweep_answers(half_way(sweep, folder))


def tables(folder):
    write_pickle(
        folder / "unfitted.pickle", {name: jobs.unfitted(name) for name in jobs.ESTIMATORS}
    )
    for name in jobs.ESTIMATORS:
        estimator = jobs.fit_table(name, jobs.unfitted(name))
        if name in jobs.SAVED_BY_JOBLIB:  # before its first prediction, and the pickle after
            joblib.dump(estimator, folder / f"{name}.joblib")
        yield name, jobs.table_answers(name, estimator)
        write_pickle(folder / f"{name}.pickle", estimator)
        if name in jobs.TABLE_FILES:
            estimator.save(folder / f"{name}.model")


def variationals(folder):
    # A module keeps only some of its penalties and priors, but an estimator keeps any that it gets.
    options = {name: make() for name, (_, make) in jobs.VARIATIONALS.items()}
    for name in jobs.VARIATIONALS:
        bnn = jobs.variational(name, options[name])
        optimiser = jobs.optimiser_for(name, bnn)
        if name in jobs.SAVED_WHOLE:
            torch.save(bnn, folder / f"{name}.untrained.pt")
        jobs.train(bnn, optimiser)
        state = {"module": bnn.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save(state, folder / f"{name}.state.pt")
        if name in jobs.SAVED_WHOLE:
            torch.save((bnn, optimiser), folder / f"{name}.with-optimiser.pt")
            write_pickle(folder / f"{name}.posterior.pickle", bnn.posterior())
        yield name, jobs.variational_answers(bnn)
        write_pickle(folder / f"{name}.pickle", bnn)
        jobs.train(bnn, optimiser)
        yield f"{name} later", jobs.variational_answers(bnn)
    write_pickle(folder / "options.pickle", options)

    bnn = jobs.variational("default")
    jobs.objective(bnn)
    write_pickle(folder / "before-backward.pickle", bnn)


def penalties(folder):
    for name, make in jobs.PENALTIES.items():
        penalty = make()
        write_pickle(folder / f"{name}.pickle", penalty)
        yield name, jobs.penalty_answers(penalty)


KINDS = {kind.__name__: kind for kind in (posteriors, checkpoints, tables, variationals, penalties)}


def main(release, *kinds):
    for kind in kinds or KINDS:
        folder = Path(release, kind)
        folder.mkdir(parents=True)
        answers = {
            f"{name}/{key}": tensor.detach().clone().contiguous()
            for name, by_key in KINDS[kind](folder)
            for key, tensor in by_key.items()
        }
        safetensors.torch.save_file(answers, folder / "answers.tensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
