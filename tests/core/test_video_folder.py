"""A folder of videos as a dataset."""

import struct

import av
import cv2
import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset
from robostage.core.video import write_video

CONTAINERS = {
    "mp4": "libx264",
    "MOV": "libx264",
    "mkv": "libx264",
    "webm": "libvpx-vp9",
    "avi": "mpeg4",
    "mpg": "mpeg2video",
    "mts": "libx264",
    "wmv": "wmv2",
    "flv": "flv",
    "gif": "gif",
}


def write(path, count=3, size=(32, 48), codec="libx264"):
    """Frame n has the grey level 10 n."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25, options={"g": "6"})
        stream.height, stream.width = size
        stream.pix_fmt = "gray" if codec == "gif" else "yuv420p"
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((*size, 3), 10 * number, np.uint8))))
        container.mux(stream.encode())


@pytest.mark.parametrize(("suffix", "codec"), [*CONTAINERS.items(), ("avi", "libx264")])
def test_each_common_container_gives_the_frames_asked_for(tmp_path, suffix, codec):
    write(tmp_path / f"clip.{suffix}", 20, codec=codec)
    for path in (tmp_path, tmp_path / f"clip.{suffix}"):
        (episode,) = open_dataset(path)
        assert episode.length == 20
        for numbers in (range(20), [1, 9, 19]):
            np.testing.assert_allclose(episode.frames("video", numbers).mean(axis=(1, 2, 3)) / 10, numbers, atol=0.45)


def test_episodes_are_in_natural_order_with_their_own_sizes_and_tasks(tmp_path):
    for name, size in (("b/10.mp4", (32, 48)), ("b/2.mp4", (64, 32)), ("a.mp4", (32, 48)), (".cache/1.mp4", (32, 48))):
        write(tmp_path / name, size=size)
    (tmp_path / "b/._2.mp4").write_text("what macOS adds")
    (tmp_path / "b/task.txt").write_bytes("\ufeffpour the café\r\n".encode())
    source = open_dataset(tmp_path)
    assert [episode.metadata["file"] for episode in source] == ["a.mp4", "b/2.mp4", "b/10.mp4"]
    assert [episode.task for episode in source] == ["", "pour the café", "pour the café"]
    assert source[1].frames("video").shape == (3, 64, 32, 3) and not source.columns


@pytest.mark.parametrize(("cosine", "sine"), [(0, 1), (-1, 0), (0, -1)])
def test_a_phones_video_is_turned_upright_as_opencv_turns_it(tmp_path, cosine, sine):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:16, :16] = 255
    write_video(file := tmp_path / "phone.mp4", [frame] * 3, 10)
    content = bytearray(file.read_bytes())
    matrix = (cosine, sine, 0, -sine, cosine)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(number << 16 for number in matrix))
    file.write_bytes(content)
    player = cv2.VideoCapture(str(file))
    player.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    upright, source = player.read()[1], open_dataset(tmp_path)
    assert upright[0, 0, 0] < 30 and source.cameras["video"] == upright.shape[:2]
    np.testing.assert_allclose(source[0].frames("video")[0], upright, atol=30)


def test_a_damaged_video_is_named_and_the_others_can_be_read(tmp_path):
    write(tmp_path / "2.mp4")
    (tmp_path / "1.mp4").write_text("not a video")
    with pytest.raises(DatasetError, match=r"1\.mp4"):
        open_dataset(tmp_path)[0].frames("video")
    assert open_dataset(tmp_path, [1])[0].length == 3


def test_the_cameras_of_a_dataset_further_down_are_not_taken_for_episodes(tmp_path):
    write(tmp_path / "runs/one/videos/episode_0.mp4")
    (tmp_path / "runs/one/data.hdf5").touch()
    with pytest.raises(DatasetError, match="not a dataset"):
        open_dataset(tmp_path)
