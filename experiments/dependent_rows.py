"""Coverage of the table estimators in gaps, on new groups, on the future, and at every level.

    python experiments/dependent_rows.py --data DIR [gaps groups future levels]

DIR has tables/bike-hour.csv, tables/insurance.csv, and in uci/ the files that outliers.py
describes. Each line gives the coverage of the 50, 80 and 90% intervals, the NLL, the RMSE and the
root mean square sd, with the defaults or with the rows taken as independent.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from priorwise.tabular import Regressor

LEVELS = (0.5, 0.8, 0.9)
INDEPENDENT = {"groups": False, "time": False}


def scored(model: Regressor, x: pd.DataFrame, y: pd.Series) -> list[float]:
    prediction = model.predict_distribution(x)
    scores = [prediction.metrics(y.to_numpy(float), level=level) for level in LEVELS]
    sd = float(prediction.std.square().mean().sqrt())
    return [*(each["coverage"] for each in scores), scores[0]["nll"], scores[0]["rmse"], sd]


def show(name: str, scores: list[float]) -> None:
    *covered, nll, rmse, sd = scores
    covered = " ".join(f"{each:.1%}" for each in covered)
    print(f"{name}: {covered}, NLL {nll:.3f}, RMSE {rmse:.4g}, sd {sd:.4g}", flush=True)


def report(name: str, model: Regressor, x: pd.DataFrame, y: pd.Series) -> None:
    show(name, scored(model, x, y))


def gaps(folder: Path) -> None:
    """The test rows are the middle third of each input in turn (Foong et al., 2019)."""
    for name in ("yacht", "energy", "concrete", "airfoil"):
        table = pd.read_csv(folder / "uci" / f"{name}.csv")
        x, y, scores = table.iloc[:, :-1], table.iloc[:, -1], []
        for column in x:
            place = x[column].rank(method="first") / len(x)
            in_gap = (place > 1 / 3) & (place <= 2 / 3)
            model = Regressor(random_state=0).fit(x[~in_gap], y[~in_gap])
            scores.append(scored(model, x[in_gap], y[in_gap]))
        show(f"{name}, gaps", np.mean(scores, 0))


def patients(count: int, visits: int, generator: np.random.Generator) -> pd.DataFrame:
    """Visits that are near copies, with an effect of the patient that no input explains."""
    patient = np.arange(count).repeat(visits)
    x = generator.normal(size=(count, 5))[patient] + generator.normal(0, 0.05, (len(patient), 5))
    y = x[:, 0] + np.sin(2 * x[:, 1]) + generator.normal(size=count)[patient]
    frame = pd.DataFrame(x, columns=list("abcde"))
    return frame.assign(patient_id=patient, y=y + generator.normal(0, 0.2, len(y)))


def groups(folder: Path) -> None:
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
    frame = pd.read_csv(folder / "tables" / "bike-hour.csv")
    x, y = frame.drop(columns=["instant", "casual", "registered", "cnt"]), frame["cnt"]
    is_later = frame["dteday"] >= "2012-07-01"
    for how, options in (("default", {}), ("independent", INDEPENDENT)):
        model = Regressor(random_state=0).fit(x[~is_later], y[~is_later], **options)
        report(f"bike hours, {how}, last six months", model, x[is_later], y[is_later])


def levels(folder: Path) -> None:
    frame = pd.read_csv(folder / "tables" / "insurance.csv")
    y = frame.pop("charges")
    x, new_x, y, new_y = train_test_split(frame, y, test_size=0.25, random_state=0)
    report("insurance", Regressor(random_state=0).fit(x, y), new_x, new_y)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gaps, groups, future, levels)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.data)
