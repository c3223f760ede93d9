"""What a robot's numbers mean: one description, how it is read from a dataset, and the checks and limits from it."""
