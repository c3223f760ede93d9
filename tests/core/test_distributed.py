"""Two real ranks agree on results and on errors."""

import subprocess
import sys

RANK = """
from datetime import timedelta
from robostage.core.distributed import DistributedContext
from robostage.core.errors import DatasetError

def fail_on_rank_1():
    if context.rank == 1:
        raise DatasetError("Broken.", "Mend it.")

context = DistributedContext("cpu", timedelta(minutes=2))
assert context.on_rank_0(lambda: f"from {context.rank}") == "from 0"
try:
    context.on_all(fail_on_rank_1)
except DatasetError as error:
    assert context.gather((context.rank, error.remedy)) == [(0, "Mend it."), (1, "Mend it.")]
    DistributedContext("cpu", timedelta(minutes=2), exit_on_error=True).on_all(fail_on_rank_1)
"""


def test_every_rank_gets_the_result_or_the_error_and_one_prints_it(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", tmp_path / "rank.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1 and done.stderr.count("Error on rank 1: Broken. Mend it.") == 1, done.stderr
