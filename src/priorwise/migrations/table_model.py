"""Earlier releases' table models and estimators."""

PICKLED_CLASSES: dict[str, str | None] = {}
