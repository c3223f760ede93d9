"""What the processes of `support.fork` do."""

import gc
import os
import shutil
import signal
import sys
import types

import pytest
import torch

from robostage.core.errors import RobostageError
from robostage.train import train
from robostage.train.training.learner import Learner

_CHANGES_TO_FILES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def train_until_file_operation(config, options, fatal):
    """Train, and die by SIGKILL just before the change to a file that is number `fatal` since the first update."""
    update, seen = Learner.train_step, []

    def count(event, arguments):
        writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in _CHANGES_TO_FILES and writes:
            seen.append(event)
            if len(seen) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    def start_counting(self, *arguments):
        Learner.train_step = update
        sys.addaudithook(count)
        return update(self, *arguments)

    Learner.train_step = start_counting
    train(config, options)


def train_as_rank(rank, count, per_node, port, launches, sigterm):
    """With `sigterm`, the last rank gets that signal during its first update."""
    place = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node}
    os.environ.update(
        {name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    torch.distributed.init_process_group("gloo")
    update = Learner.train_step

    def signalled(self, *arguments):
        Learner.train_step = update
        os.kill(os.getpid(), signal.SIGTERM)
        return update(self, *arguments)

    if sigterm and rank == count - 1:
        Learner.train_step = signalled
    for config, options in launches:
        train(config, options)
    torch.distributed.destroy_process_group()


def train_and_outlive_ddp(rank, port, config, options):
    """One of two ranks whose group `train` makes. It fails unless DDP's wrapper is gone when the group is ended."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    destroy, wrappers = torch.distributed.destroy_process_group, []

    def counted(group=None):
        wrappers.append(sum(type(item) is torch.nn.parallel.DistributedDataParallel for item in gc.get_objects()))
        destroy(group)

    torch.distributed.destroy_process_group = counted
    train(config, options)
    assert wrappers == [0]


def train_with_a_full_disk_on_rank_1(rank, port, config, options):
    if rank == 1:
        shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)
    train_as_rank(rank, 2, 2, port, [(config, options)], sigterm=False)


def expect_error(config, options, message):
    with pytest.raises(RobostageError, match=message):
        train(config, options)


def call(environment, function, *arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*arguments)
