"""The scorer that learns from DINOv2's patches, with its real weights where they can be downloaded."""

import json

import numpy as np
import pytest

from robostage.core import EpisodeData, write_dataset
from robostage.pbrl import VideoSettings
from robostage.pbrl.encoding.encoders import Encoder
from robostage.pbrl.scorers import SCORERS, Features
from robostage.pbrl.scorers.leftovers import most_finished_first
from tests.pbrl.support import TINY_ENCODER, run, scene
from tests.pbrl.test_scorers import features
from tests.review.support import write_labels

WAY = np.linspace(0, 1, 20)
TABLE, BLOCK, PLACED, TIPPED = np.eye(4, dtype=np.float32)


def with_objects(seed, end=PLACED, forgets=False):
    """The pixels are those of a success. Only the patches show what became of a second, smaller object."""
    patches = np.tile(TABLE, (len(WAY), 16, 16, 1))
    patches[: None if forgets else 10, 12, 2:4] = BLOCK
    patches[15:, 12, 12:14] = TABLE if forgets else end
    noisy = np.random.default_rng(seed).normal(patches, 0.002).astype(np.float32)
    video = features(scene(WAY, seed=seed))
    return Features(video.pooled, {**video.maps, "objects": noisy.reshape(len(WAY), 256, 4)})


REFERENCES = [with_objects(seed) for seed in range(4)]


def peak(scorer, video):
    return scorer.curves(video).max()


def test_a_small_object_that_is_left_behind_costs_much_and_a_success_nothing():
    plain, learned = (SCORERS[name](REFERENCES) for name in ("progress", "learned"))
    success, failure = with_objects(9), with_objects(9, forgets=True)
    assert peak(plain, success) == peak(plain, failure)
    assert peak(learned, failure) < peak(learned, success) - 0.3
    assert peak(learned, success) == pytest.approx(peak(plain, success), abs=0.1)


def test_a_marked_failure_teaches_it_a_kind_that_the_references_cannot():
    scorer, success, tipped = SCORERS["learned"](REFERENCES), with_objects(9), with_objects(9, (PLACED + TIPPED) / 2)
    before = peak(scorer, success) - peak(scorer, tipped)
    scorer.learn([], [with_objects(5, (PLACED + TIPPED) / 2)])
    assert before < 0.1 and peak(scorer, success) - peak(scorer, tipped) > before + 0.15


def test_with_dinov2_the_successes_are_found_where_most_episodes_fail(real_dinov2, tiny_weights):
    encoder = Encoder(VideoSettings("learned", feature_extractor=TINY_ENCODER, encoder_weights=tiny_weights))
    arms = [[0, 1], [0, 1], [0, 0.3], [0, 1], [0, 1], [0, 1]]
    blocks = [[0, 0], [0, 1], [0, 0], [0, 0], [0, 1], [0, 0]]
    encoded = [encoder(scene(arm, block)) for arm, block in zip(arms, blocks, strict=True)]
    assert set(most_finished_first([Features(maps.pop("pooled"), maps) for maps in encoded])[:2]) == {1, 4}


def test_a_build_uses_the_wrist_camera_and_the_marks(tmp_path, tiny_weights):
    def episode(seed):
        columns = dict.fromkeys(
            ("observation.state", "action"), np.random.default_rng(seed).random((20, 2), np.float32)
        )
        frames = scene(WAY, np.minimum(WAY, 1 if seed % 2 else 0.2), seed)
        return EpisodeData(
            "push", columns, {"observation.images.image": frames, "observation.images.wrist_image": ~frames}
        )

    write_dataset(data := tmp_path / "data", map(episode, range(8)), fps=10)
    write_labels(data, *({"episode": number, "success": bool(number % 2)} for number in (0, 1, 3, 7)))
    encoder = ("--feature-extractor", TINY_ENCODER, "--encoder-weights", tiny_weights)
    result = run("build", "--dataset-1", data, "--output-dir", tmp_path / "out", "--scorer", "learned", *encoder)
    assert result.exit_code == 0 and "0 marked successes and 1 failures" in result.output
    references = json.loads((tmp_path / "out/manifest.json").read_text())["references"]
    assert references["episodes"] == {"": [1, 3, 7]} and len(references["camera_weights"][""]) == 2
