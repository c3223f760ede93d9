import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from robostage.core import DatasetError, EpisodeData, write_dataset
from robostage.core.video import write_video
from robostage.pbrl import PbrlLowdimDataset, load_pairs
from robostage.pbrl.report.page import accuracy_by_retention
from robostage.pbrl.scorers import SCORERS, Scorer
from tests.core.refusals import assert_refused_without_torch
from tests.pbrl.support import run, scene, write_rollouts


def succeeds(*words):
    result = run(*words)
    assert result.exit_code == 0, result.output
    return result.output


def fails(*words):
    result = run(*words)
    assert result.exit_code != 0, result.output
    return result.output


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_a_saved_dataset_equals_the_class_and_outlives_its_sources(pools, tmp_path):
    held_out = ["--val_ratio_data1", 0.2, "--val-ratio-data2", 0.25, "--n-demos-for-preference", 3]
    assert "Agreement with reward gained (the target)" in succeeds(*pools.build, *pools.video, *held_out)
    options = {"scorer": "progress", "published": False, "keep": 0.5, "val_ratio_data1": 0.2, "val_ratio_data2": 0.25}
    made = PbrlLowdimDataset(**pools.arguments, **options)
    made_validation = made.get_validation_dataset()
    for name in ("demos", "rollouts", "cache"):
        shutil.rmtree(tmp_path / name)
    loaded = load_pairs(pools.out)
    torch.testing.assert_close(list(loaded), list(made))
    torch.testing.assert_close(list(loaded.get_validation_dataset()), list(made_validation))
    assert loaded.accuracy == made.accuracy and len(made_validation) > 0
    pairs = np.load(pools.out / "pairs.npz")
    assert pairs["indices"].tolist() == made.indices.tolist()
    assert pairs["label"].tolist() == (pairs["votes_2"] > pairs["votes"])[:, 0].tolist()

    succeeds("report", pools.out)
    page = (pools.out / "report.html").read_text()
    assert all(f"The {name} pairs" in page for name in ("clearest", "closest", "wrong"))
    assert page.count("data:image/png") == 4 and page.count("data:image/jpeg") >= 8
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_each_task_has_its_own_references_and_its_text_stays_text(pools, tmp_path):
    def episode(number):
        way, task = np.linspace(0, 1, 16 + number), ("<b>right</b>", "left")[number % 2]
        columns = {"observation.state": way[:, None], "action": way[:, None], "next.reward": way}
        frames = scene(way[::-1] if task == "left" else way, seed=number)
        return EpisodeData(task, columns, {"observation.images.image": frames})

    write_dataset(tmp_path / "two", map(episode, range(8)))
    selected = ["--dataset-1", tmp_path / "two", "--episodes-1", "2-7", "--sequence-length", 4, "--target", "level"]
    succeeds("build", *selected, "--output-dir", pools.out, *pools.video)
    assert manifest(pools.out)["references"]["episodes"] == {"<b>right</b>": [2, 4, 6], "left": [3, 5, 7]}
    assert manifest(pools.out)["training"]["agreement"]["level"]["percent"] > 95
    pairs = np.load(pools.out / "pairs.npz")
    assert (pairs["source_episodes"] == pairs["indices"][:, ::2] + 2).all()
    assert not (pairs["source_episodes"].sum(axis=1) % 2).any()
    succeeds("report", "--output-dir", pools.out)
    page = (pools.out / "report.html").read_text()
    assert "&lt;b&gt;right" in page and "<b>right" not in page


def test_without_rewards_accuracy_is_unknown(pools, tmp_path):
    blind = write_rollouts(tmp_path / "blind", [np.linspace(0, 1, n) for n in (12, 14)], rewards=False)
    build = ["build", "--dataset-1", blind, "--output-dir", pools.out, "--sequence-length", 4]
    assert "--pseudo-preference" in fails(*build)
    assert "Accuracy: unknown" in succeeds(*build, *pools.video, "--expert", pools.demos, "--scorer", "orca")
    succeeds("report", pools.out)
    assert "Accuracy is unknown" in (pools.out / "report.html").read_text()


def test_true_votes_need_no_videos(pools):
    shutil.rmtree(pools.rollouts.parent / "videos")
    assert "Kept 50 of 200 pairs, with votes from rewards" in succeeds(*pools.build, "--keep", 0.25)
    succeeds("report", pools.out)
    assert "no frames to show" in (pools.out / "report.html").read_text()


def test_reruns_skip_rebuild_or_refuse(pools, tmp_path):
    build = [*pools.build, *pools.video, "--scorer", "dtw"]
    succeeds(*build)
    first = manifest(pools.out)
    moved = shutil.copytree(pools.demos.parent, tmp_path / "moved") / "data.hdf5"
    assert "already holds these pairs" in succeeds(*build, "--dataset-1", moved)
    assert "pairs.keep: was 0.5, now 0.2" in fails(*build, "--keep", 0.2)
    assert "dataset 2: was" in fails(*build, "--dataset-2", moved)
    assert "None of the 200 pairs" in fails(*build, "--seg-margin", 9, "--overwrite")
    assert manifest(pools.out) == first and len(load_pairs(pools.out)) == 100

    (pools.out / "report.html").touch()
    write_video(pools.rollouts.parent / "videos/episode_0.mp4", scene(np.linspace(1, 0, 41)), 10)
    assert "built again" in succeeds(*build)
    assert manifest(pools.out)["files"]["pairs.npz"] != first["files"]["pairs.npz"]
    assert not (pools.out / "report.html").exists()
    succeeds(*build, "--keep", 0.2, "--overwrite")
    assert len(load_pairs(pools.out)) == 40


def test_a_damaged_or_newer_dataset_is_refused(pools):
    succeeds(*pools.build)
    (pools.out / "episodes.npz").write_bytes(b"PK")
    with pytest.raises(DatasetError, match=r"episodes\.npz is missing, damaged"):
        load_pairs(pools.out)
    succeeds(*pools.build)
    assert len(load_pairs(pools.out)) == 200
    (pools.out / "manifest.json").write_text(json.dumps({**manifest(pools.out), "version": 3}))
    assert "Upgrade robostage" in fails("report", pools.out)


@pytest.mark.parametrize(("name", "flags"), [("manifest.json", ["--overwrite"]), ("pairs.npz", [])])
def test_other_peoples_files_are_not_replaced(pools, name, flags):
    pools.out.mkdir()
    (pools.out / name).write_text("{}")
    assert name in fails(*pools.build, *flags)
    assert (pools.out / name).read_text() == "{}"


MISTAKES = [
    (["--keep", 0], "keep is 0"),
    (["--keep", 0.5, "--seg-margin", 0.1], "only one of them"),
    (["--no-pseudo-preference", "--scorer", "orca"], "Drop one of the two"),
    (["--scorer", "orka"], "Did you mean 'orca'"),
    (["--obs-keys", "ob"], "Did you mean 'obs'"),
    (["--dataset-2", "nowhere"], "does not exist"),
    (["--feature-extractor", "vip_resnet50"], "--encoder-weights"),
    (["--encoder-weights", "absent.pt"], "no file absent.pt"),
    (["--pseudo-preference", "--device", "gpu"], "'gpu' is not a device"),
]


@pytest.mark.parametrize(("flags", "message"), MISTAKES)
def test_a_mistake_is_one_message(pools, flags, message):
    assert message in fails(*pools.build, *flags)
    assert not (pools.out / "manifest.json").exists()


def test_a_mistake_is_refused_before_torch_is_imported(pools, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/readme.txt").write_text("not a dataset")
    columns = {"observation.state": np.zeros((4, 2)), "action": np.zeros((4, 2))}
    frames = {f"observation.images.{name}": np.zeros((4, 16, 16, 3), np.uint8) for name in ("top", "wrist")}
    write_dataset(tmp_path / "two_cameras", [EpisodeData("lift", columns, frames)] * 3)
    own = ["--dataset-1", tmp_path / "two_cameras", "--dataset-2", tmp_path / "two_cameras"]
    mistakes = [
        *MISTAKES,
        (["--dataset-1", tmp_path / "notes"], "notes"),
        (own, "has no rewards"),
        ([*own, "--pseudo-preference", "--camera", "side"], "side"),
    ]
    assert_refused_without_torch([(["pbrl", *pools.build, *flags], message) for flags, message in mistakes])


def test_all_zero_rewards_are_refused_as_votes(pools, tmp_path):
    zeros = write_rollouts(tmp_path / "zeros", [np.zeros(9)])
    assert "is zero" in fails("build", "--dataset-1", zeros, "--output-dir", pools.out)


def test_published_means_orca_and_its_margin(pools):
    succeeds(*pools.build, *pools.video, "--published", "--sequence-length", 24)
    made = PbrlLowdimDataset(**pools.arguments | {"n_demos_for_preference": 10, "sequence_length": 24})
    torch.testing.assert_close(list(load_pairs(pools.out)), list(made))


def test_a_scorer_needs_only_its_class_and_its_entry(pools, monkeypatch):
    class Clock(Scorer):
        def __init__(self, references, context=3):
            pass

        def curves(self, episode, without=None):
            return np.linspace(0, 1, len(episode) + 1)[None]

    monkeypatch.setitem(SCORERS, "clock", Clock)
    succeeds(*pools.build, *pools.video, "--scorer", "clock")
    pairs = np.load(pools.out / "pairs.npz")
    lengths = pools.arguments["replay_buffer_1"].episode_lengths[pairs["indices"][:, :1]]
    np.testing.assert_allclose(pairs["votes"], 8 / lengths, rtol=1e-6)


def test_accuracy_by_retention_leaves_out_ties():
    scores, truth = (
        np.array([[0, 1], [0, 4], [0, 3], [0, 2], [1, 1]]),
        np.array([[0, 1], [0, 1], [1, 1], [1, 0], [0, 1]]),
    )
    np.testing.assert_allclose(accuracy_by_retention(scores, truth), [[20, 40, 60, 80], [100, 100, 50, 200 / 3]])


def test_a_warm_build_imports_no_heavy_library(pools):
    succeeds(*pools.build, *pools.video)
    words = [str(word) for word in (*pools.build, *pools.video, "--overwrite")]
    script = (
        "import sys; from robostage.pbrl.commands import group; group(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 'timm', 'tensorflow', 'lerobot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *words], check=True)


def test_real_push_t_with_a_real_encoder(real_data, tmp_path):
    build = [
        *(
            "build",
            "--dataset-1",
            real_data / "pusht.zarr",
            "--episodes-1",
            "17,18,24",
            "--output-dir",
            tmp_path / "out",
        ),
        *("--expert-episodes", "6,8,19,30", "--feature-extractor", "timm:resnet18.a1_in1k"),
    ]
    assert "--keep 0.5" in fails(*build, "--scorer", "orca", "--seg-margin", 0.3)
    succeeds(*build)
    training = manifest(tmp_path / "out")["training"]
    assert training["kept"] == 2500 and training["agreement"]["gain"]["percent"] > 85
