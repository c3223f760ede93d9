"""Sampling a flow: Euler steps from noise to a chunk, with or without an old chunk to join."""

from collections.abc import Callable

import torch
from torch import Tensor

from robostage.train.model.config import ModelConfig
from robostage.train.model.inputs import Chunks, FlowNoise, Guidance


def sampling_times(steps: int) -> list[float]:
    return [1 - step / steps for step in range(steps)]


def within_delay(delay: Tensor, horizon: int) -> Tensor:
    """Which of a chunk's steps run before it arrives, on a new last axis."""
    return torch.arange(horizon, device=delay.device) < delay[..., None]


def integrate(
    config: ModelConfig,
    predict: Callable[[Chunks, int], Chunks],
    noise: FlowNoise,
    guidance: Guidance | None,
    steps: int,
) -> Chunks:
    """`predict` gives the model's output for the noisy chunks of a step, which counts from 0."""
    pinned = None
    if guidance is not None and config.max_delay:
        pinned = within_delay(guidance.delay, config.action_horizon)[..., None]

    def pin(actions: Tensor) -> Tensor:
        return actions if guidance is None or pinned is None else guidance.actions.where(pinned, actions)

    def advance(chunk: Tensor, prediction: Tensor, time: float, guidance: Guidance | None = None) -> Tensor:
        velocity = (chunk - prediction) / time if config.prediction == "sample" else prediction
        if guidance is not None:
            velocity = guidance.steer(chunk, velocity, time, steps)
        return chunk - velocity / steps

    actions, tracks = pin(noise.actions), noise.tracks
    for step, time in enumerate(sampling_times(steps)):
        predicted = predict(Chunks(actions, tracks), step)
        actions = pin(advance(actions, predicted.actions, time, guidance))
        if tracks is not None and predicted.tracks is not None:
            tracks = advance(tracks, predicted.tracks, time)
    return Chunks(actions, tracks)
