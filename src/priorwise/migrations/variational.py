"""Earlier releases' `Variational` modules."""

PICKLED_CLASSES: dict[str, str | None] = {}
