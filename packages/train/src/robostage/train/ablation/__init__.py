"""The sweep over speed sets. `sweep` carries it out, and `jobs` makes each experiment's commands."""
