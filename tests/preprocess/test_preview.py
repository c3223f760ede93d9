import base64
import re
import shutil

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import SettingsError
from robostage.core.main import main
from robostage.preprocess import preview
from tests.preprocess.support import SPATIAL, convert, make_episode, pictures, write_shards


def shown(page, kind):
    found = re.findall(rf'src="data:image/jpeg;base64,([^"]+)" alt="{kind} frame', page.read_text())
    return [cv2.imdecode(np.frombuffer(base64.b64decode(each), np.uint8), cv2.IMREAD_COLOR_RGB) for each in found]


def likeness(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_each_source_frame_stands_beside_its_own_latent(tmp_path):
    write_shards(tmp_path / SPATIAL, [make_episode(0, 7, "<script>é</script>")])
    convert(tmp_path / SPATIAL, tmp_path / "out", val_ratio=0, frame_stride=3)
    result = CliRunner().invoke(main, ["preprocess", "preview", str(tmp_path / "out"), "--frames", "2"])
    page = tmp_path / "out" / "preview.html"
    assert result.exit_code == 0 and str(page) in result.stdout
    assert "&lt;script&gt;é" in page.read_text() and "stand-in VAE" in page.read_text()
    expected = [cv2.resize(pictures([0, camera], 7)[step, 51:205], (320, 192)) for camera in (0, 1) for step in (0, 6)]
    for frame, source, decoded in zip(expected, shown(page, "source"), shown(page, "decoded"), strict=True):
        assert likeness(frame, source) > 0.99 and likeness(frame, decoded) > 0.8


def test_a_moved_source_is_replaced_by_the_videos_or_found_again(tmp_path):
    write_shards(tmp_path / SPATIAL, [make_episode(0, 2)])
    convert(tmp_path / SPATIAL, tmp_path / "out", val_ratio=0, videos=True)
    moved = shutil.move(tmp_path / SPATIAL, tmp_path / "moved")
    page = preview(tmp_path / "out", frames=1)
    assert len(shown(page, "source")) == 2 and "does not exist" in page.read_text()
    assert "camera wrist_image" in preview(tmp_path / "out", frames=1, rlds_dir=moved).read_text()


def test_another_tools_dataset_is_shown_without_sources(tmp_path, output):
    (output / "manifest.json").unlink()
    page = preview(output, tmp_path / "page.html", ids=["libero_spatial_0005"], frames=1, svd_path="stand-in")
    assert (len(shown(page, "source")), len(shown(page, "decoded"))) == (0, 2)


def test_an_unknown_episode_and_another_vae_are_refused(reference, svd_folder):
    with pytest.raises(SettingsError, match="Did you mean 'libero_spatial_0003'"):
        preview(reference, ids=["libero_spatial_3"])
    with pytest.raises(SettingsError, match="was not encoded with"):
        preview(reference, svd_path=str(svd_folder))
