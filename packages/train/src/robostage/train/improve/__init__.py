"""The loop in which a policy learns from its own rollouts: planning its rounds, and reporting on them."""
