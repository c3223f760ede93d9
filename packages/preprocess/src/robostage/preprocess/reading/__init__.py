"""Step 1: from source datasets to frames and states in Ctrl-World's conventions."""
