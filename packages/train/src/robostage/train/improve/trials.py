"""What a person's marks on a real robot's rollouts say of the rounds that made them."""

from collections import Counter

from robostage.core.trials import TrialScore, read_all_trials
from robostage.train.checkpoint import Checkpoint
from robostage.train.improve.folder import LoopFolder, policy_name


def trials_by_round(loop: LoopFolder) -> dict[int, TrialScore]:
    """Only a recording that names its policy counts. All are of one speed: that at which most rounds were tried."""
    settings = loop.settings
    runs = (loop.run(policy_name(settings.method, number)) for number in range(settings.rounds + 1))
    rounds = {Checkpoint.open(run).recorded.id: number for number, run in enumerate(runs)}
    # A recording of corrections holds only what went wrong, and would make any later round look better.
    whole = [path for path in settings.rollouts if not loop.corrections(path)]
    marked = [
        (rounds[trial.policy_id], trial)
        for trial in read_all_trials([*whole, *settings.trials])
        if trial.policy_id in rounds and trial.success is not None and not trial.is_dropped
    ]
    tried = Counter(speed for speed, _ in {(trial.speed, number) for number, trial in marked})
    counts = Counter(trial.speed for _, trial in marked)
    speed = max(counts, key=lambda each: (tried[each], counts[each]), default="")
    by_round = {n: [trial for own, trial in marked if own == n and trial.speed == speed] for n in rounds.values()}
    return {number: TrialScore.of("", f"round {number}", speed, own) for number, own in by_round.items() if own}
