"""Build preference pairs from rewards or from video."""
