"""One turn of the loop: claim its folder, and then name the steps that are left or write the report."""

from pathlib import Path

from robostage.core.errors import SettingsError
from robostage.core.outputs import claim_output, saved_record
from robostage.train.checkpoint import Checkpoint
from robostage.train.improve.folder import LoopFolder
from robostage.train.improve.inputs import require_same_inputs
from robostage.train.improve.plan import Step, remaining_steps
from robostage.train.improve.results import Results
from robostage.train.improve.settings import ImproveSettings

_RECORD_FILE, _VERSION = "improve.json", 1
_MAY_CHANGE = ("policy", "data_root", "rounds", "controls", "rollouts", "trials", "progress")


def recorded_method(root: Path) -> dict[str, str]:
    """The method of the loop that is in `root`, if any is, as a setting. A rerun keeps it whatever the default is."""
    saved = saved_record(root.expanduser() / _RECORD_FILE, _VERSION) or {}
    return {"method": saved["method"]} if "method" in saved else {}


def advance(root: Path, settings: ImproveSettings) -> list[Step] | Results:
    loop = LoopFolder(root.expanduser().absolute(), settings)
    start = settings.policy and Checkpoint.open(settings.policy)
    if start and start.published:
        raise SettingsError(
            f"{start.path} is a published policy, which does not record its demonstrations or how it was trained.",
            "Fine-tune it on your demonstrations with --pytorch-weight-path, and improve that run.",
        )
    record = {name: value for name, value in settings.to_dict().items() if name not in _MAY_CHANGE}
    record |= {"version": _VERSION, "simulated": not settings.rollouts, "policy": start and [start.run_id, start.step]}
    remedy = "Use the same settings again, or choose another --project-root (for Make, OUT)."
    # The partial files here belong to the steps, one of which may be running. Each sweeps its own.
    with claim_output(loop.root, _RECORD_FILE, record, remedy=remedy, sweep=False):
        steps = remaining_steps(loop)
        require_same_inputs(loop)
        if steps:
            loop.report.unlink(missing_ok=True)
            loop.summary.unlink(missing_ok=True)
            return steps
        from robostage.train.improve.report import write_report  # matplotlib is slow to import

        return write_report(loop)
