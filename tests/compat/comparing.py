"""Comparing today's values with a release's."""

import json
import math


def released(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def regressions(old, new, tolerance=0.0, where=""):
    """A line for everything in `old` that `new` lacks or has changed. A dict may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line
            for key, value in old.items()
            for line in (
                regressions(value, new[key], tolerance, f"{where}/{key}") if key in new else [f"{where}/{key} is gone"]
            )
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [line for place, pair in pairs for line in regressions(*pair, tolerance, f"{where}/{place}")]
    if isinstance(old, float) and isinstance(new, float):
        same = math.isclose(old, new, rel_tol=tolerance, abs_tol=tolerance / 10)
    else:
        same = old == new
    return [] if same else [f"{where} was {old!r} and is {new!r}"]
