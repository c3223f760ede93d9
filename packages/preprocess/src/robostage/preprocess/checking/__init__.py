"""Afterwards: verifying and previewing a Ctrl-World dataset, whichever tool wrote it."""
