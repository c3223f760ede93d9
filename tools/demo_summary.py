"""Says what `make demo` made, from the files themselves."""

import argparse
from pathlib import Path

from robostage.core.files import read_json
from robostage.train.checkpoint import Checkpoint, read_metrics, saved_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--project-root", type=Path, required=True)
    root = parser.parse_args().project_root

    print("\nThe demo made:")
    annotations = [read_json(file) for file in root.glob("ctrl_world/annotation/*/*.json")]
    frames = sum(annotation["video_length"] for annotation in annotations)
    print(f"  A Ctrl-World dataset of {len(annotations)} episodes and {frames:,} frames, through the stand-in VAE")
    print(f"    {root / 'ctrl_world'}")
    for run in filter(saved_steps, sorted(root.glob("checkpoints/pi05_tiny/*"))):
        step = Checkpoint.open(run).step
        losses = [line["held_out_loss"] for line in read_metrics(run) if "held_out_loss" in line]
        print(f"  A speed-conditioned pi05_tiny: held-out loss {losses[0]:.3f} to {losses[-1]:.3f} in {step} steps")
        print(f"    {run / str(step)}")
    pairs = read_json(root / "pbrl" / "manifest.json")["training"]
    print(f"  {pairs['kept']:,} preference pairs labelled from video, the clearest of {pairs['drawn']:,}")
    print(f"    {root / 'pbrl'}  (see report.html there)")
    contents = "training and a short evaluation" if any(root.glob("evaluations/*")) else "training"
    print(f"  A report on {contents}")
    print(f"    {root / 'report' / 'report.html'}")
    print("\nThe small VAE and the tiny policy are stand-ins, and this training is too short to master the tasks.")
    print("The README says how to use your own data and the real models.")


if __name__ == "__main__":
    main()
