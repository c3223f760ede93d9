"""What a run takes from a policy's rollouts: which frames, and with which actions."""
