"""Step 2: encoding each video's frames as features, which are cached."""
