"""Step 3: writing episodes, the meta files and the manifest."""
