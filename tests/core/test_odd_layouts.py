"""ALOHA's files, robomimic's masks, UMI's codecs and Open X-Embodiment's actions; and files that go away."""

import json
import shutil

import h5py
import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset
from robostage.core.roles import choose_column
from robostage.core.summary import summarise
from tests.core.odd_datasets import (
    TASKS,
    pictures,
    shown,
    state_of,
    write_aloha,
    write_lerobot,
    write_rlds,
    write_robomimic,
)

ALL = list(range(24))


@pytest.mark.parametrize("packing", ["padded", "strings", "ragged", "raw"])
def test_aloha_has_a_file_an_episode(tmp_path, packing):
    for number, episode in ((2, 0), (10, 1)):
        write_aloha(tmp_path / f"episode_{number}.hdf5", episode, packing)
    source = open_dataset(tmp_path)
    assert (list(source.indices), source.cameras, set(source.columns)) == (
        [2, 10],
        {"cam_high": (32, 32)},
        {"action", "qpos"},
    )
    assert shown(source[1].frames("cam_high")) == ({1}, ALL)
    np.testing.assert_array_equal(source[1].column(choose_column(source, "state", None, "")), state_of(1))
    assert len({episode.camera_fingerprint("cam_high") for episode in (*source, *open_dataset(tmp_path))}) == 2


def test_robomimics_masks_are_splits(tmp_path):
    path = write_robomimic(tmp_path / "demo.hdf5", train=[1, 2], valid=[0], better=[0, 1])
    assert [episode.split for episode in open_dataset(path)] == ["val", "train", "train"]


@pytest.mark.parametrize("link", ["data/demo_3", "data/demo_0/obs/wrist_image", "the file"])
def test_a_dangling_link_is_named(tmp_path, link):
    path = write_robomimic(tmp_path / "a.hdf5")
    if link == "the file":
        (tmp_path / "b.hdf5").symlink_to(tmp_path / "gone.hdf5")
    else:
        with h5py.File(path, "a") as file:
            file[link] = h5py.ExternalLink("gone.hdf5", "/x")
    with pytest.raises(DatasetError, match="is a link to .*gone.hdf5, which is missing"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "a"}, {"mode": "r", "locking": True}])
def test_a_file_that_h5py_has_open_is_read(tmp_path, options):
    with h5py.File(path := write_robomimic(tmp_path / "demo.hdf5"), **options) as own:
        np.testing.assert_array_equal(open_dataset(path)[2].column("state"), own["data/demo_2/obs/state"])
        assert own


@pytest.mark.parametrize("error", [MemoryError(), OSError("Can't read data (memory allocation failed for chunk)")])
def test_a_lack_of_memory_is_not_called_damage(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    source = open_dataset(write_robomimic(tmp_path / "demo.hdf5"))
    monkeypatch.setattr(h5py.Dataset, "__getitem__", fail)
    with pytest.raises(DatasetError, match="Memory ran out while reading .*demo.hdf5"):
        source[0].column("state")


def write_zarr(path, codec):
    """As UMI and Diffusion Policy do: zarr v2, with a picture to a chunk."""
    import imagecodecs

    frames = np.concatenate([pictures(episode) for episode in range(2)])
    settings = {"jpegxl": {"level": 99, "lossless": False, "effort": None}, "jpeg2k": {"level": 50, "tile": None}}[
        codec
    ]
    arrays = {"meta/episode_ends": np.array([24, 48]), "data/camera0_rgb": frames}
    arrays |= {f"data/{name}": np.concatenate([state_of(0), state_of(1)]) for name in ("state", "action")}
    for key, values in arrays.items():
        (path / key).mkdir(parents=True)
        is_camera = values is frames
        chunks = (
            [getattr(imagecodecs, f"{codec}_encode")(frame) for frame in frames] if is_camera else [values.tobytes()]
        )
        for number, chunk in enumerate(chunks):
            (path / key / (f"{number}" + ".0" * (values.ndim - 1))).write_bytes(chunk)
        array = {"zarr_format": 2, "order": "C", "filters": None, "fill_value": 0, "dtype": values.dtype.str}
        array |= {"shape": values.shape, "chunks": (len(values) // len(chunks), *values.shape[1:])}
        array["compressor"] = {"id": f"imagecodecs_{codec}", **settings} if is_camera else None
        (path / key / ".zarray").write_text(json.dumps(array))
    (path / ".zgroup").write_text('{"zarr_format": 2}')
    return path


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_zarr_pictures_in_image_codecs(tmp_path, codec):
    path = shutil.make_archive(tmp_path / "buffer.zarr", "zip", write_zarr(tmp_path / "folder", codec))
    assert shown(open_dataset(path)[1].frames("camera0_rgb")) == ({1}, ALL)


@pytest.mark.parametrize("gripper", ["gripper", "gripper_closedness_action"])
def test_an_action_that_is_a_map_is_joined(tmp_path, capsys, gripper):
    parts = {"world_vector": slice(3), "rotation_delta": slice(3, 6), gripper: 6, "terminate_episode": 7}
    source = open_dataset(write_rlds(tmp_path, action={f"action/{name}": places for name, places in parts.items()}))
    expected = np.sin(state_of(1) * 50)
    np.testing.assert_array_equal(source[1].column("action"), expected[:, :7])
    assert "without action/terminate_episode" in capsys.readouterr().err
    chosen = choose_column(source, "action", "action/terminate_episode+action/world_vector", "")
    np.testing.assert_array_equal(source[1].column(chosen), expected[:, [7, 0, 1, 2]])
    assert list(source.cameras) == ["image"]


def test_an_empty_instruction_is_reported(tmp_path):
    summary = summarise(open_dataset(write_rlds(tmp_path, [TASKS[0], "", TASKS[2]])))
    assert summary.as_json()["episodes_without_task"] == [1] and "no task   episode 1" in summary.as_text()


WRITERS = {
    "v2.1": lambda folder: write_lerobot(folder, "v2.1"),
    "v3.0": lambda folder: write_lerobot(folder, "v3.0"),
    "pngs": lambda folder: write_lerobot(folder, "v3.0", pngs=True),
    "hdf5": lambda folder: write_robomimic(folder / "demo.hdf5"),
    "zarr": lambda folder: write_zarr(folder, "jpegxl"),
    "rlds": write_rlds,
}


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("mishap", ["moved", "cut", "zeroed"])
def test_a_file_that_goes_bad_after_opening_is_named(tmp_path, layout, mishap):
    (folder := tmp_path / "data").mkdir()
    source = open_dataset(WRITERS[layout](folder))
    camera = next(iter(source.cameras))
    episode = source[0]
    episode.probe_camera(camera)
    if mishap == "moved":
        folder.rename(tmp_path / "elsewhere")
    for file in folder.rglob("[!.]*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:20] if mishap == "cut" else bytes(file.stat().st_size))
    for read in (lambda: source[1].frames(camera, [5]), lambda: source[1].camera_fingerprint(camera)):
        with pytest.raises(DatasetError, match=str(folder)):
            read()
