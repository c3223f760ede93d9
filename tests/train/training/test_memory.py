import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.errors import SettingsError
from robostage.train import get_config
from robostage.train.training import memory
from robostage.train.training.memory import Footprint, StepPlan, Trial, find_plan, micro_batch_sizes
from robostage.train.training.tuning import trainable_model

CARD = 80


class Card:
    """A GPU on which a sample takes 3, or 0.5 with checkpointing. Overflowing it is fatal unless it is `alone`."""

    def __init__(self, held, alone, passing=2.0):
        self.held, self.alone, self.passing = held, alone, passing

    def need(self, plan):
        held = self.held + 19 * plan.gather_once
        return held, held + self.passing + plan.micro_batch * (0.5 if plan.checkpointing else 3)

    def trial(self, plan):
        held, peak = self.need(plan)
        assert peak <= CARD or self.alone, "the other ranks would hang"
        return Trial(peak, held) if peak <= CARD else Trial(math.inf)

    def plan(self, share, checkpointing=None, gathered=None):
        sizes = micro_batch_sizes(share, None)
        settings = {"checkpointing": checkpointing, "gathered": gathered, "can_overflow": self.alone}
        return find_plan(self.trial, sizes, CARD, **settings)[0]


@given(held=st.floats(1, 70), share=st.integers(1, 256), alone=st.booleans(), passing=st.floats(0, 3))
def test_the_plan_fits_and_no_rank_overflows_on_the_way(held, share, alone, passing):
    card = Card(held, alone, passing)
    plan = card.plan(share, gathered=None if alone else 19)
    assert card.need(plan)[1] <= 0.92 * CARD and plan.micro_batch <= share
    if alone and (larger := [size for size in micro_batch_sizes(share, None) if size > plan.micro_batch]):
        assert card.need(replace(plan, micro_batch=larger[0]))[1] > 0.92 * CARD


def test_room_is_spent_on_speed():
    assert Card(9, alone=False).plan(8, gathered=19) == StepPlan(8, checkpointing=False, gather_once=True)
    assert Card(55, alone=False).plan(32, gathered=19).gather_once is False
    assert Card(67, alone=True).plan(64) == StepPlan(8, checkpointing=True)
    assert Card(9, alone=True).plan(64, checkpointing=True) == StepPlan(64, checkpointing=True)
    with pytest.raises(torch.OutOfMemoryError, match="not even 1"):
        Card(79, alone=True).plan(64)


def test_a_small_card_is_refused_before_loading_unless_lora_is_trained(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 128 * 10**9)
    full, cuda = get_config("pi05"), torch.device("cuda")
    with pytest.raises(SettingsError, match="does not fit.*--trainable lora"):
        memory.require_room(Footprint.of(trainable_model(full), full), cuda, 24 * 10**9, shards=1)
    lora = replace(full, trainable="lora")
    footprint = Footprint.of(trainable_model(lora), lora)
    memory.require_room(footprint, cuda, 12 * 10**9, shards=1)
    assert footprint.frozen + 2 * (footprint.weights_file + footprint.state_file) < 9e9
