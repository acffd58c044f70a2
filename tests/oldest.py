"""Prints pip constraints that hold each dependency at its lower bound, for `make test-oldest`."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = ("arviz", "botorch", "lightning", "tensorboard", "transformers")  # those for users


def constraints():
    wanted = PROJECT["dependencies"] + [
        each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra]
    ]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", each) for each in wanted)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds]


if __name__ == "__main__":
    print(*constraints(), sep="\n")
