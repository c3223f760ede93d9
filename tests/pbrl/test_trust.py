"""References, cameras, folders of videos and the progress file, through the command."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from robostage.core import EpisodeData, open_dataset, sample_path, write_dataset
from robostage.core.commands.sample import command as sample
from robostage.core.video import write_video
from robostage.pbrl import load_pairs
from tests.pbrl.support import scene, write_rollouts
from tests.pbrl.test_commands import fails, manifest, succeeds

MISMATCH = "do not look like the references"


def progress_by_episode(file):
    table = pq.read_table(file).to_pandas()
    return {number: rows["progress_sparse"].to_numpy() for number, rows in table.groupby("episode_index")}


def build_on(dataset, pools, *flags):
    sizes = ["--sequence-length", 4, "--num-queries", 200]
    return succeeds("build", "--dataset-1", dataset, "--output-dir", pools.out, *sizes, *pools.video, *flags)


def test_the_shortest_demonstrations_are_passed_over_when_they_are_aborted(pools, tmp_path):
    ways = [np.linspace(0, 1, 20 + number) for number in range(8)]
    demos = write_rollouts(tmp_path / "mixed", [ways[0][:9], *ways, ways[1][:11]])
    assert "so are not references: [0, 9]" in build_on(demos, pools, "--n-demos-for-preference", 2)
    references = manifest(pools.out)["references"]
    assert (references["episodes"], references["passed_over"]) == ({"": [1, 2]}, {"": [0, 9]})
    assert not manifest(pools.out)["warnings"]


def test_many_aborted_demonstrations_put_the_remaining_references_in_doubt(pools, tmp_path):
    ways = [np.linspace(0, 1, 20 + number) for number in range(11)]
    demos = write_rollouts(tmp_path / "mixed", [*ways, *(way[:9] for way in ways[:5])])
    assert "may be too: [0, 1]. Watch them" in build_on(demos, pools, "--n-demos-for-preference", 2)
    assert "--expert-episodes" in manifest(pools.out)["warnings"][0]


def test_folders_of_videos_of_any_size_are_labelled_and_their_accuracy_is_estimated(pools, tmp_path):
    whole, stalled = np.linspace(0, 1, 30), np.minimum(np.linspace(0, 1, 30), 0.3)
    write_video(tmp_path / "clips/good.mp4", scene(whole, seed=70).repeat(4, axis=1).repeat(4, axis=2), 10, crf=10)
    write_video(tmp_path / "clips/<b>stalled.mp4", scene(stalled, seed=71), 10, crf=10)
    told = build_on(pools.demos.parent / "videos", pools, "--dataset-2", tmp_path / "clips", "--frame-size", 32)
    assert "Estimated from cut and reversed references" in told and "Warning" not in told
    assert manifest(pools.out)["references"]["estimated_accuracy"] > 95
    curves = progress_by_episode(pools.out / "progress_2.parquet")
    assert curves[0].max() < 0.5 and curves[1][-1] > 0.8
    assert load_pairs(pools.out)[0]["action_2"].shape == (4, 0)
    succeeds("report", pools.out)
    page = (pools.out / "report.html").read_text()
    assert page.count("data:video/mp4") == page.count("<polyline") == 6 and "(&lt;b&gt;stalled.mp4)" in page


def test_references_of_another_scene_get_a_warning_that_stays_with_the_pairs(pools, tmp_path):
    stripes = np.where(np.arange(32) // 4 % 2, 120, -60)[:, None] * [1, 0, -1]
    for number in range(4):
        frames = (scene(np.linspace(0, 1, 20), seed=number) + stripes).clip(0, 255).astype(np.uint8)
        write_video(tmp_path / f"other/{number}.mp4", frames, 10, crf=10)
    build = [*pools.build, "--feature-extractor", "timm:resnet18.a1_in1k", "--frame-stride", 4]
    assert "Warning" not in succeeds(*build)
    assert MISMATCH in succeeds(*build, "--expert", tmp_path / "other", "--overwrite")
    assert MISMATCH in succeeds(*build, "--expert", tmp_path / "other")
    succeeds("report", pools.out)
    assert MISMATCH in (pools.out / "report.html").read_text()


@pytest.mark.parametrize(("camera", "is_another"), [("image", False), ("wrist_image", True)])
def test_references_from_another_camera_get_a_warning(tmp_path, camera, is_another):
    demos = open_dataset(sample_path("demos"))
    episodes = [episode for episode in demos if episode.task == demos[0].task][:7]
    for number, episode in enumerate(episodes):
        folder, view = ("pool", "image") if number < 3 else ("references", camera)
        frames = episode.frames(f"observation.images.{view}", np.linspace(0, episode.length - 1, 10).astype(int))
        write_video(tmp_path / folder / f"{number}.mp4", frames, 10, crf=10)
    build = ["--dataset-1", tmp_path / "pool", "--expert", tmp_path / "references", "--output-dir", tmp_path / "out"]
    assert (MISMATCH in succeeds("build", *build, "--sequence-length", 2, "--num-queries", 50)) == is_another


def test_a_pool_that_gets_nowhere_gets_a_warning(pools, tmp_path):
    idle = write_rollouts(tmp_path / "idle", [np.linspace(0, 0.2, 12)] * 2, seed=30)
    assert "No episode gets halfway" in build_on(idle, pools, "--expert", pools.demos)


@pytest.fixture
def two_cameras(tmp_path):
    def episode(number):
        way = np.linspace(0, 1, 16 + number)
        noise = scene(np.random.default_rng(number).random(len(way)), seed=number)
        columns = {"observation.state": way[:, None], "action": way[:, None], "next.reward": way}
        cameras = {"observation.images.image": scene(way, seed=number), "observation.images.noise": noise}
        cameras["observation.images.wrist_image"] = cameras["observation.images.image"]
        return EpisodeData("push", columns, cameras)

    write_dataset(tmp_path / "two", map(episode, range(6)))
    return tmp_path / "two"


def test_a_wrist_camera_counts_for_less_than_a_fixed_one_that_shows_as_much(pools, two_cameras):
    build_on(two_cameras, pools, "--camera", "observation.images.image,observation.images.wrist_image")
    assert manifest(pools.out)["references"]["camera_weights"][""] == pytest.approx([10 / 11, 1 / 11])


def test_of_several_cameras_the_one_that_shows_progress_decides(pools, two_cameras):
    build_on(two_cameras, pools, "--camera", "observation.images.noise,observation.images.image", "--target", "level")
    assert manifest(pools.out)["references"]["camera_weights"][""][1] > 0.9
    assert manifest(pools.out)["training"]["agreement"]["level"]["percent"] > 95


def test_lerobot_weighs_frames_by_the_progress_file(pools, two_cameras):
    torch = pytest.importorskip("torch")
    rabc = pytest.importorskip("lerobot.rewards.sarm.rabc")
    build_on(two_cameras, pools, "--episodes-1", "2-5", "--num-queries", 1)
    columns = ["index", "episode_index", "frame_index"]
    stored = [pq.read_table(file, columns=columns) for file in sorted(two_cameras.glob("data/*/*.parquet"))[2:]]
    ours = pq.read_table(pools.out / "progress_1.parquet")
    assert ours.select(columns).to_pylist() == [row for table in stored for row in table.to_pylist()]
    weigher = rabc.RABCWeights(pools.out / "progress_1.parquet", chunk_size=8, device=torch.device("cpu"))
    first, last = stored[0]["index"][0].as_py(), stored[0]["index"][-1].as_py()
    weights, _ = weigher.compute_batch_weights({"index": torch.tensor([first + 4, last])})
    assert len(weigher.progress_lookup) == 18 + 19 + 20 + 21 and weights[0] > 5 * weights[1]


def test_a_stride_encodes_fewer_frames_and_still_scores_every_step(pools, encoder_use):
    succeeds(*pools.build, *pools.video, "--frame-stride", 3)
    lengths = [24, 20, 22, 26, 18, 40, 24, 30, 28]
    assert encoder_use.frames == sum(len({*range(0, steps, 3), steps - 1}) for steps in lengths)
    assert list(map(len, progress_by_episode(pools.out / "progress_2.parquet").values())) == lengths[5:]
    assert manifest(pools.out)["training"]["agreement"]["gain"]["percent"] > 90
    succeeds(*pools.build, "--overwrite")
    assert not list(pools.out.glob("*.parquet"))


def test_an_episode_beyond_the_limit_is_refused_before_any_work(pools, encoder_use, monkeypatch):
    monkeypatch.setattr("robostage.pbrl.encoding.cache.MOST_FRAMES", 30)
    assert "--frame-stride 2" in fails(*pools.build, *pools.video) and not encoder_use.loads


def test_a_folder_keeps_its_encoder_and_scorer_until_it_is_overwritten(pools, tiny_weights):
    succeeds(*pools.build, *pools.video, "--scorer", "dtw")
    assert "already holds these pairs" in succeeds(*pools.build, "--encoder-weights", tiny_weights)

    succeeds(*pools.build, *pools.video, "--scorer", "progress_v1", "--overwrite")
    first = manifest(pools.out)
    video = {
        name: value for name, value in first["settings"]["video"].items() if not name.startswith(("frame", "screen"))
    }
    as_released = first | {"settings": first["settings"] | {"video": video | {"scorer": "progress"}}, "inputs": "older"}
    (pools.out / "manifest.json").write_text(json.dumps(as_released))
    for _ in range(2):
        assert "keeps its scorer, progress_v1" in succeeds(*pools.build, *pools.video)
        assert manifest(pools.out)["files"]["pairs.npz"] == first["files"]["pairs.npz"]
    assert "scorer progress," in succeeds(*pools.build, *pools.video, "--overwrite")


def test_a_build_that_stopped_is_finished_with_the_scorer_that_the_command_names(pools):
    fails(*pools.build, *pools.video, "--seg-margin", 9)
    printed = succeeds(*pools.build, *pools.video)
    assert "scorer progress," in printed and "now labelled with the scorer progress and" in printed


def test_the_manuals_example_with_rewards_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/pbrl.md").read_text()
    export, build = (shlex.split(line, comments=True) for line in re.findall("^robostage (.*)", manual, re.M)[:2])
    assert CliRunner().invoke(sample, export[1:]).exit_code == 0
    assert "Kept 5,000 of 5,000 pairs, with votes from rewards" in succeeds(*build[1:])
