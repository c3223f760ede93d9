"""What a build made, in a few lines for the screen and for the page."""

from typing import Any

from robostage.pbrl.labelling.pairs import TRUTHS


def summary(manifest: dict[str, Any]) -> list[str]:
    video, training, validation = manifest["settings"]["video"], manifest["training"], manifest["validation"]
    votes = "rewards"
    if video:
        votes = f"video (scorer {video['scorer']}, target {video['target']}, encoder {video['feature_extractor']})"
    lines = [f"Kept {training['kept']:,} of {training['drawn']:,} pairs, with votes from {votes}."]
    if training["tied"]:
        lines.append(f"{training['tied']:,} of them have equal votes, and so state no preference.")
    if video and training["agreement"] is None:
        lines.append("Accuracy: unknown, since there are no rewards to compare with.")
    elif video:
        for target in sorted(TRUTHS, key=lambda name: name != video["target"]):
            found = training["agreement"][target]
            percent = "unknown" if found["percent"] is None else f"{found['percent']:.1f}%"
            asked = "the target" if target == video["target"] else "not the target"
            lines.append(
                f"Agreement with {TRUTHS[target]} ({asked}): {percent}; true ties left out: {found['ties']:,}."
            )
    if video and (estimate := manifest["references"]["estimated_accuracy"]) is not None:
        lines.append(
            f"Estimated from cut and reversed references, each left out in turn: {estimate:.1f}%. "
            "They hold no failures, so this may be high."
        )
    if validation["drawn"]:
        lines.append(f"Validation: kept {validation['kept']:,} of {validation['drawn']:,} pairs of held-out episodes.")
    return lines
