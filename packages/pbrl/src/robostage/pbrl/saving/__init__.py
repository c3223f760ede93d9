"""Step 4: writing the pairs to a folder, and opening such a folder again."""
