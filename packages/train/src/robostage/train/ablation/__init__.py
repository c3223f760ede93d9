"""The sweep over speed sets: `settings.AblationSettings` and `sweep.run_ablation`."""
