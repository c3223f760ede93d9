"""Step 5: describing a saved dataset, on the screen and as a page."""
