"""Earlier releases' posteriors."""

PICKLED_CLASSES: dict[str, str | None] = {}
