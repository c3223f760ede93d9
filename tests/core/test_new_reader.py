"""A new format needs one module and one row of READERS."""

import numpy as np
import pytest

from robostage.core import DatasetError, open_dataset, readers

MODULE = """
import numpy as np
from robostage.core.episodes import ColumnSpec, Episode, EpisodeSource

class NpySource(EpisodeSource):
    format = "npy"

    def __init__(self, path):
        self.path, self.actions = path, np.load(path)
        self.indices, self.cameras = range(len(self.actions)), {}
        self.columns = {"action": ColumnSpec((), "int64")}

    def _episode(self, index):
        return NpyEpisode(self, index)

class NpyEpisode(Episode):
    length = property(lambda self: self.source.actions.shape[1])
    _frames = _camera_fingerprint = None

    def _column(self, name):
        return self.source.actions[self.index]
"""


def test_a_registered_format_opens_by_its_file_or_its_folder(tmp_path, monkeypatch):
    (tmp_path / "npy.py").write_text(MODULE)
    np.save(tmp_path / "demos.npy", np.arange(6).reshape(2, 3))
    reader = readers.Reader("npy:NpySource", "numpy", "an array of actions", suffixes=(".npy",))
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    monkeypatch.setattr(readers, "READERS", [*readers.READERS, reader])
    for path in (tmp_path / "demos.npy", tmp_path):
        assert open_dataset(path, [1])[0].column("action").tolist() == [3, 4, 5]
    with pytest.raises(DatasetError, match="robostage reads .* an array of actions"):
        open_dataset(tmp_path / "npy.py")
