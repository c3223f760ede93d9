import dataclasses

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from robostage.train.commands import inspect, norm_stats
from robostage.train.configs import CONFIG_NAMES
from robostage.train.data import Loader
from tests.train.model.support import train_sentencepiece
from tests.train.synthetic import libero_episodes

STAGE_1, STAGE_2 = "pi05_tiny_stage1_align", "pi05_tiny_stage2_track"

STAGE_2_REPORT = """\
device=cpu
preprocess.transforms=6
raw_sample
  image: (256, 256, 3)
  wrist_image: (256, 256, 3)
  agentview_mesh_vertices_2d: (7, 2)
  wrist_mesh_vertices_2d: (7, 2)
  wrist_tracks: (32, 2)
  track_targets_raw: (16, 39, 2)
  actions: (7,)
preprocessed_sample
  observation/image: (224, 224, 3)
  observation/wrist_image: (224, 224, 3)
  observation/query_state: (78,)
  track_targets: (16, 78)
  actions: (16, 7)
config=pi05_libero_stage2_track
repo_id={dataset}
batch_index=0
observation.state shape=(2, 78)
observation.image keys=['base_0_rgb', 'left_wrist_0_rgb']
image[base_0_rgb] shape=(2, 224, 224, 3)
image[left_wrist_0_rgb] shape=(2, 224, 224, 3)
targets.keys=['actions', 'track_targets']
targets[actions] shape=(2, 16, 32)
targets[track_targets] shape=(2, 16, 78)
schema_validation=ok
"""


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("tokenizer") / "tokenizer.model")


@pytest.fixture
def run(tokenizer_file, tracked_dataset, tmp_path):
    def invoke(config, *flags, dataset=tracked_dataset):
        words = ["--config-name", config, "--repo-id", dataset, "--tokenizer", tokenizer_file, "--device", "cpu"]
        return CliRunner().invoke(inspect.command, [*map(str, (*words, "--project-root", tmp_path, *flags))])

    return invoke


def line(result, start):
    assert result.exit_code == 0, result.output
    (found,) = (text for text in result.stdout.splitlines() if text.startswith(start))
    return found


def spoil(monkeypatch, part, **changes):
    """Make the loader give batches whose `part` has each field changed by a function."""
    real = Loader.batch

    def batch(self, step):
        good = real(self, step)
        fields = {name: change(getattr(getattr(good, part), name)) for name, change in changes.items()}
        return dataclasses.replace(good, **{part: dataclasses.replace(getattr(good, part), **fields)})

    monkeypatch.setattr(Loader, "batch", batch)


def test_the_lines_that_people_grep(run, make_dataset):
    dataset = make_dataset(count=2, length=4, size=(256, 256), tracks=True)
    result = run("pi05_libero_stage2_track", "--inspect-sample", dataset=dataset)
    assert result.stdout.startswith(STAGE_2_REPORT.format(dataset=dataset)), result.output
    stage_1 = run("pi05_libero_stage1_align", "--skip_norm_stats", dataset=dataset)
    assert line(stage_1, "targets") == "targets.shape=(2, 16, 32)"
    assert "far_outside" not in stage_1.stdout


@pytest.mark.parametrize("config", CONFIG_NAMES)
def test_every_config_passes_and_nothing_is_written(run, config, tmp_path, request):
    # That preset takes only Push-T's two numbers, so LIBERO's seven do not fit it.
    own_data = {"dataset": request.getfixturevalue("real_data") / "pusht.zarr"} if config == "pi05_tiny_pusht" else {}
    result = run(config, "--batch-size", 3, "--num-batches", 2, **own_data)
    assert result.exit_code == 0, result.output
    assert result.stdout.count("schema_validation=ok") == 2
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "part", "changes", "message"),
    [
        (STAGE_1, "observation", {"images": lambda _: {}}, "expected at least 1 image, actual 0"),
        (STAGE_1, "observation", {"state": lambda x: x[:1]}, "state: expected shape (2, ...), actual (1, 78)"),
        (STAGE_1, "targets", {"actions": lambda x: x[:, :10]}, "expected shape (2, 16, ...), actual (2, 10, 32)"),
        (STAGE_1, "targets", {"tracks": lambda _: torch.zeros(2)}, "(2, 16, ...), actual a dict of {'actions': (2, 16"),
        (STAGE_2, "targets", {"tracks": lambda _: None}, "(2, 16, 78), actual one array of shape (2, 16, 32)"),
        (
            STAGE_2,
            "targets",
            {"actions": lambda x: x[:1]},
            "[actions]: expected shape (2, 16, ...), actual (1, 16, 32)",
        ),
        (STAGE_2, "targets", {"tracks": lambda x: x[..., :64]}, "expected shape (2, 16, 78), actual (2, 16, 64)"),
        (STAGE_2, "targets", {"tracks": lambda x: x[:, :8]}, "expected shape (2, 16, 78), actual (2, 8, 78)"),
    ],
)
def test_a_broken_schema_fails_with_both_shapes(run, monkeypatch, config, part, changes, message):
    spoil(monkeypatch, part, **changes)
    result = run(config)
    assert result.exit_code == 1
    assert message in result.stderr
    assert "schema_validation=ok" not in result.output


def test_data_without_tracks_names_the_columns_and_the_command(run, libero_dataset):
    result = run("pi05_libero_stage2_track", dataset=libero_dataset)
    assert result.exit_code == 1
    assert "agentview_mesh_vertices_2d, wrist_mesh_vertices_2d, wrist_tracks, track_targets_raw" in result.stderr
    assert f"robostage train tracks {libero_dataset} OUT" in result.stderr


def test_non_finite_values_are_reported_and_fail(run, monkeypatch):
    spoil(monkeypatch, "targets", actions=lambda x: x.index_put((torch.tensor(0),) * 3, torch.tensor(np.nan)))
    result = run("pi05_tiny")
    assert result.exit_code == 1
    assert "non_finite state=0 actions=1" in result.stdout


def test_outliers_are_located_and_speeds_counted(run, make_dataset):
    episodes = libero_episodes()
    episodes[4].columns["action"][20, 1] = 30
    flags = ("--batch-size", 20, "--data.online-sliding-speeds", 0.5, 2)
    result = run("pi05_tiny", *flags, dataset=make_dataset(episodes))
    found = line(result, "dataset.far_outside_statistics[actions]")
    assert "count=1 " in found
    assert found.endswith("at episode 4, step 20, column 1")
    counts = dict(part.split("=") for part in line(result, "speeds").split()[1:])
    assert list(counts) == ["0.5x", "2x"]
    assert sum(map(int, counts.values())) == 20


def test_saved_statistics_are_used_only_for_their_own_data(run, tracked_dataset, tmp_path):
    words = ["--config-name", "pi05_tiny", "--repo-id", str(tracked_dataset), "--project-root", str(tmp_path)]
    path = CliRunner().invoke(norm_stats.command, words).stdout.strip()
    assert line(run("pi05_tiny"), "norm_stats") == f"norm_stats={path}"
    assert "not saved" in line(run("pi05_tiny", "--data.episodes", "0-2"), "norm_stats")


def test_the_picture_shows_tracks_and_takes_any_prompt(run, make_dataset, tmp_path):
    episodes = [dataclasses.replace(e, task=r"pay $\nonsense{ and $5") for e in libero_episodes(count=2, tracks=True)]
    flags = ["--data.online-sliding-speeds", "1,2", "--data.shared-prefix", "--data.speed-integration", "modulation"]
    result = run(STAGE_2, *flags, "--picture", tmp_path / "batch.png", dataset=make_dataset(episodes))
    assert line(result, "targets[track_targets]") == "targets[track_targets] shape=(2, 2, 16, 78)"
    pixels = np.asarray(Image.open(tmp_path / "batch.png").convert("RGB"))
    assert (pixels == (0x00, 0xE5, 0xFF)).all(axis=-1).sum() > 2 * 25
    assert "End it in" in run(STAGE_2, "--picture", tmp_path / "batch.txt").stderr
