"""Turn demonstrations into a Ctrl-World dataset."""
