import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from robostage.core.files import write_json
from robostage.core.video import iter_video, write_video
from robostage.train import Checkpoint
from robostage.train.commands.report import command
from robostage.train.evaluation import ReplaySettings, replay_dataset
from robostage.train.evaluation.results import video_path
from robostage.train.report import ReportSettings, write_report

WIDE = "pi05_online_sliding_range_wide_text"


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def add_metrics(root, run):
    lines = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)] + [{"step": 3, "held_out_loss": 0.4321}]
    write_lines(root / "checkpoints/pi05_tiny" / run / "metrics.jsonl", [*lines, {"step": 4, "loss": float("nan")}])


def add_evaluation(root, run, step=100, task="lift", **changes):
    """Four starts: all succeed in 40 steps at 1x; at 2x, two succeed in 25, one fails and one crashes."""
    folder = root / "evaluations/pi05_tiny" / run / f"{step}-widened"
    about = {"format_version": 1, "config": "pi05_tiny", "run": run, "run_id": "r", "step": step, "tag": ""}
    about |= {"controller": "widened", "stand_in": True, "trained_speeds": [1, 2], "speed_integration": "text"}
    protocol = {"seed": 7, "replan_steps": 5, "max_steps": None, "image_size": None}
    write_json(folder / "evaluation.json", about | {"retiming": "anchored", "protocol": protocol} | changes)
    fast = [{"success": True, "steps": 25}] * 2 + [{"steps": 50, "clipped_steps": 10}, {"crash": "<b>boom</b>"}]
    episodes = [{"start": start, "speed": 1.0, "success": True, "steps": 40} for start in range(4)]
    episodes += [{"start": start, "speed": 2.0, **outcome} for start, outcome in enumerate(fast)]
    write_lines(folder / "episodes.jsonl", [{"task": task, **episode} for episode in episodes])
    write_json(folder / "summary.json", {})
    return folder


def read(root):
    return (root / "report/report.html").read_text(), json.loads((root / "report/report.json").read_text())


def test_the_page_the_json_and_the_csv_agree_and_the_clip_is_in_step(tmp_path):
    odd_name = "<script>$\\x$ é"
    for run in (WIDE, odd_name):
        add_metrics(tmp_path, run)
    add_evaluation(tmp_path, odd_name, task="libero_10:2")
    folder = add_evaluation(tmp_path, WIDE)
    for speed, length in ((1, 21), (2, 14)):
        shades = np.linspace(0, 240, length).astype(np.uint8)
        write_video(video_path(folder, "lift", 0, speed), [np.full((64, 64, 3), shade) for shade in shades], 10)
    write_report(tmp_path, ReportSettings(gif=True))

    page, content = read(tmp_path)
    [row] = [one for one in content["results"] if (one["task"], one["speed"]) == ("lift", 2)]
    expected = {"experiment": "range_wide", "controller": "widened", "successes": 2, "episodes": 3, "crashes": 1}
    assert row | expected | {"realised_speed": 1.6, "clipped_share": 0.1} == row
    with (tmp_path / "report/report.csv").open() as file:
        assert {name: str("" if value is None else value) for name, value in row.items()} in list(csv.DictReader(file))
    assert {one["suite"] for one in content["results"]} == {"robostage", "libero_10"}
    for text in ("2/3 (67%)", "21% to 94%", "1.60", "0.4321", "tiny stand-in", "&lt;script&gt;", "&lt;b&gt;boom"):
        assert text in page
    assert "<script" not in page
    assert {source[:14] for source in re.findall(r'(?:src|href)="([^"]*)"', page)} == {
        "data:image/png",
        "data:video/mp4",
    }

    [clip] = tmp_path.glob("report/clips/**/*.mp4")
    frames = list(iter_video(clip))
    assert [frames[13][60, 30, 0], frames[13][60, 100, 0]] == pytest.approx([156, 240], abs=8)
    assert Image.open(clip.with_suffix(".gif")).n_frames > 10


def test_loss_curves_alone_need_neither_torch_nor_the_simulator(tmp_path):
    add_metrics(tmp_path, WIDE)
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'mujoco', 'robostage.sim']))\n"
        "from robostage.train.report import write_report; write_report(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    page, content = read(tmp_path)
    assert "No run has been evaluated yet" in page
    assert page.count("data:image/png") == 2
    assert [one["value"] for one in content["losses"]] == [1, 1 / 2, 1 / 3, 0.4321]


def test_old_steps_are_hidden_and_doubtful_results_are_flagged(tmp_path):
    add_evaluation(tmp_path, WIDE, step=100)
    folder = add_evaluation(tmp_path, WIDE, step=1000)
    (folder / "summary.json").unlink()
    with (folder / "episodes.jsonl").open("a") as episodes:
        episodes.write('{"task": "pick_place", "start": 0, "speed": 1.0, "steps": 9}\n')
    add_evaluation(tmp_path, "future", format_version=99)
    write_report(tmp_path)
    page, content = read(tmp_path)
    assert {(one["step"], one["complete"]) for one in content["results"]} == {(1000, False)}
    assert "unfinished" in page
    assert "not run equally often" in page
    assert "Upgrade robostage" in page
    write_report(tmp_path, ReportSettings(only=("range_wide",), all_steps=True))
    assert {one["step"] for one in read(tmp_path)[1]["results"]} == {100, 1000}
    assert "<td>range_wide, step 100, widened</td><td>4/4 at 1.00</td><td>2/3 at 1.60, 1 crashed" in read(tmp_path)[0]


def test_results_of_an_overwritten_run_are_left_out(tmp_path, checkpoint):
    shutil.copytree(checkpoint.parent, tmp_path / "checkpoints/pi05_tiny" / WIDE)
    add_evaluation(tmp_path, WIDE, step=100)
    add_evaluation(tmp_path, WIDE, step=2, run_id=Checkpoint.open(checkpoint).run_id)
    write_report(tmp_path)
    page, content = read(tmp_path)
    assert {one["step"] for one in content["results"]} == {2}
    assert "overwritten" in page


def test_a_replay_can_be_reported_before_any_training(tmp_path, recording):
    replay_dataset(recording, tmp_path / "replays/demos", ReplaySettings(speeds=(2,), episodes=(0,)), workers=0)
    write_report(tmp_path)
    page, content = read(tmp_path)
    assert "lift, widened controller" in page
    assert [(one["speed"], one["successes"]) for one in content["replays"]] == [(1, 1), (2, 1)]


def test_an_empty_project_gets_one_message(tmp_path):
    result = CliRunner().invoke(command, ["--project-root", str(tmp_path)])
    assert (result.exit_code, "Train first" in result.output) == (1, True)
    assert not list(tmp_path.iterdir())


def test_seeds_are_pooled_with_their_spread_and_charts_can_be_vectors(tmp_path):
    add_evaluation(tmp_path, "mine_seed1")
    folder = add_evaluation(tmp_path, "mine_seed2")
    episodes = [(start, speed, steps) for start in range(4) for speed, steps in ((1.0, 60), (2.0, 30))]
    write_lines(
        folder / "episodes.jsonl",
        [{"task": "lift", "start": start, "speed": speed, "success": True, "steps": n} for start, speed, n in episodes],
    )
    add_evaluation(tmp_path, "other_seed1")
    add_evaluation(tmp_path, "other_seed2", step=200)
    write_report(tmp_path, ReportSettings(charts=("pdf", "svg")))

    page, content = read(tmp_path)
    [row] = [one for one in content["seeds"] if one["speed"] == 2]
    expected = {"experiment": "mine", "seeds": 2, "successes": 6, "episodes": 7, "paired_starts": 6, "success_max": 1}
    assert row | expected | {"realised_min": 1.6, "realised_max": 2, "realised_speed": (80 + 240) / (50 + 120)} == row
    assert "mine, 2 seeds" in page and "1.60 to 2.00" in page and "The seeds of other are not pooled" in page
    assert (tmp_path / "report/figures/realised_robostage.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (tmp_path / "report/figures/success_robostage.svg").read_text()


def test_a_name_reaches_no_spreadsheet_as_a_formula(tmp_path):
    for run in ("=1+1", "@x_seed1", "@x_seed2"):
        add_metrics(tmp_path, run)
        add_evaluation(tmp_path, run, tag="-2")
    write_report(tmp_path)
    cells = {
        cell
        for path in tmp_path.glob("report/*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    }
    assert {"'=1+1", "'@x", "'-2"} <= cells and not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert read(tmp_path)[1]["losses"][0]["run"] == "=1+1"
