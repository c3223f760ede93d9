"""Step 3: drawing pairs, and giving each side a vote from rewards or from a scorer's progress curve."""
