"""A part's own process. It writes the figures each time the job yields some, so being killed loses none of them."""

import json
import pkgutil
import sys
from typing import Any

from robostage.core.files import write_json

type Figures = dict[str, Any]

_OUR_PACKAGES = ("robostage", "benchmarks", "tests")


def _excuse(error: BaseException | None) -> Figures:
    """The status for an error that is the machine's lack and not a fault, if it or one of its causes is such."""
    if error is None:
        return {}
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if package and package not in _OUR_PACKAGES:
        return {"status": "skipped", "needs": [package]}
    if type(error).__name__ == "OutOfMemoryError" or "This run does not fit" in str(error):
        return {"status": "does not fit"}
    return _excuse(error.__cause__)


def main(job: str, device: str, arguments: str, file: str) -> None:
    figures: Figures = {}
    try:
        for more in pkgutil.resolve_name(job)(device, **json.loads(arguments)):
            figures |= more
            write_json(file, figures)
    except Exception as error:
        write_json(file, figures | _excuse(error))
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
