"""The trainer. `run` sets a run up, `loop` drives it, and `learner` holds what it updates."""
