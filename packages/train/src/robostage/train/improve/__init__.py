"""A policy learns from its own rollouts: recording them, samples from labelled pairs, and the loop of rounds."""
