import json
import pickle
import shutil

import numpy as np
import pytest
import zarr

from robostage.core import DatasetError, open_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(10, 8, 12, 3), dtype=np.uint8)
ACTIONS = np.arange(1, 21, dtype=np.float32).reshape(10, 2)


def write(path, *, img=PIXELS, ends=(3, 10), zarr_format=2):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in {"img": img, "action": ACTIONS, "reward": np.eye(10)[-1]}.items():
        root.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]))
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("packing", ["folder", "zipped contents", "zipped folder"])
def test_folders_and_zips_read_alike(tmp_path, zarr_format, packing):
    path = write(tmp_path / "buffer.zarr", zarr_format=zarr_format)
    if packing != "folder":
        path = shutil.make_archive(path, "zip", *([path] if packing == "zipped contents" else [tmp_path, path.name]))
    episode = pickle.loads(pickle.dumps(open_dataset(path)))[1]
    np.testing.assert_array_equal(episode.column("action"), ACTIONS[3:])
    np.testing.assert_array_equal(episode.column("reward"), [0, 0, 0, 0, 0, 0, 1])
    np.testing.assert_array_equal(episode.frames("img"), PIXELS[3:])


@pytest.mark.parametrize("img", [PIXELS.astype(np.float32), PIXELS / 255, PIXELS.transpose(0, 3, 1, 2)])
def test_pixels_in_any_usual_range_and_layout(tmp_path, img):
    frames = open_dataset(write(tmp_path / "buffer.zarr", img=img))[0].frames("img")
    np.testing.assert_array_equal(frames, PIXELS[:3], strict=True)


def test_pixels_in_another_range_are_refused(tmp_path):
    with pytest.raises(DatasetError, match="pixel values from -1"):
        open_dataset(write(tmp_path / "buffer.zarr", img=PIXELS / 127.5 - 1))[0].frames("img")


def test_lost_chunks_are_not_read_as_zeros(tmp_path):
    path = write(tmp_path / "buffer.zarr")
    (path / "data/action/2.0").unlink()
    (path / "data/img/1.0.0.0").unlink()
    with pytest.raises(DatasetError, match="lacks the chunk data/action/2.0"):
        open_dataset(path)[1].column("action")
    with pytest.raises(DatasetError, match="lacks the chunk data/img/1.0.0.0"):
        open_dataset(path)[1].frames("img")


@pytest.mark.parametrize(("ends", "message"), [((5, 3), "does not increase"), ((3, 11), "episodes end at 11")])
def test_bad_episode_ends(tmp_path, ends, message):
    with pytest.raises(DatasetError, match=message):
        open_dataset(write(tmp_path / "buffer.zarr", ends=ends))


@pytest.mark.parametrize("codec", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_a_pickled_array_is_never_loaded(tmp_path, capsys, codec):
    marker = write(tmp_path / "buffer.zarr") / "data/action/.zarray"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | codec))
    assert "action" not in open_dataset(tmp_path / "buffer.zarr").columns
    assert "Leaving out 'action'" in capsys.readouterr().err


def test_real_push_t(real_data):
    source, reference = open_dataset(real_data / "pusht.zarr"), zarr.open_group(real_data / "pusht.zarr", mode="r")
    assert (len(source), sum(episode.length for episode in source)) == (80, 9775)
    rows = slice(*reference["meta/episode_ends"][40:42])
    np.testing.assert_array_equal(source[41].column("action"), reference["data/action"][rows])
    np.testing.assert_array_equal(source[41].frames("img"), reference["data/img"][rows])
