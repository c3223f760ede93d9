"""Step 1: reading the episodes that pairs are drawn from, and finding their videos."""
