"""Coverage of the table estimators on new groups, on the future, and at every level.

    python experiments/dependent_rows.py TABLES

TABLES is a folder with bike-hour.csv and insurance.csv. Each line gives the coverage of the 50, 80
and 90% intervals and the NLL, with the defaults and with the rows taken as independent.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from priorwise.tabular import Regressor

LEVELS = (0.5, 0.8, 0.9)
INDEPENDENT = {"groups": False, "time": False}


def report(name: str, model: Regressor, x: pd.DataFrame, y: pd.Series) -> None:
    prediction = model.predict_distribution(x)
    scores = [prediction.metrics(y.to_numpy(float), level=level) for level in LEVELS]
    covered = " ".join(f"{each['coverage']:.1%}" for each in scores)
    print(f"{name}: {covered}, NLL {scores[0]['nll']:.3f}, RMSE {scores[0]['rmse']:.4g}")


def patients(count: int, visits: int, generator: np.random.Generator) -> pd.DataFrame:
    """Visits that are near copies, with an effect of the patient that no input explains."""
    patient = np.arange(count).repeat(visits)
    x = generator.normal(size=(count, 5))[patient] + generator.normal(0, 0.05, (len(patient), 5))
    y = x[:, 0] + np.sin(2 * x[:, 1]) + generator.normal(size=count)[patient]
    frame = pd.DataFrame(x, columns=list("abcde"))
    return frame.assign(patient_id=patient, y=y + generator.normal(0, 0.2, len(y)))


def groups() -> None:
    frame = patients(600, 6, np.random.default_rng(0))
    y, is_new = frame.pop("y"), frame["patient_id"] >= 150
    is_later = ~is_new & (frame.index % 6 == 0)
    train = ~is_new & ~is_later
    for name, x in (("an id", frame), ("near copies", frame.drop(columns="patient_id"))):
        for how, options in (("default", {}), ("independent", INDEPENDENT)):
            model = Regressor(random_state=0).fit(x[train], y[train], **options)
            report(f"{name}, {how}, new groups", model, x[is_new], y[is_new])
            report(f"{name}, {how}, seen groups", model, x[is_later], y[is_later])


def future(folder: Path) -> None:
    frame = pd.read_csv(folder / "bike-hour.csv").sample(4_000, random_state=0)
    x, y = frame.drop(columns=["instant", "casual", "registered", "cnt"]), frame["cnt"]
    is_later = frame["dteday"] >= "2012-07-01"
    for how, options in (("default", {}), ("independent", INDEPENDENT)):
        model = Regressor(random_state=0).fit(x[~is_later], y[~is_later], **options)
        report(f"bike hours, {how}, last six months", model, x[is_later], y[is_later])


def levels(folder: Path) -> None:
    frame = pd.read_csv(folder / "insurance.csv")
    y = frame.pop("charges")
    x, new_x, y, new_y = train_test_split(frame, y, test_size=0.25, random_state=0)
    report("insurance", Regressor(random_state=0).fit(x, y), new_x, new_y)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    tables = parser.parse_args().tables
    levels(tables)
    groups()
    future(tables)
