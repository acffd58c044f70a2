"""The three choices (loss, penalty, family) as torch objects."""
