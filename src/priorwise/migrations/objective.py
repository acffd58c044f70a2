"""Earlier releases' losses, penalties, priors and families."""

PICKLED_CLASSES: dict[str, str | None] = {}
