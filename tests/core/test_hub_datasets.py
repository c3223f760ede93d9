"""Datasets by name, against a mock of the Hub's HTTP interface on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from robostage.core import DatasetError, open_dataset, sample_path
from robostage.core.main import main

REVISION = "a" * 40
FILES = {
    file.relative_to(sample_path("demos")).as_posix(): file
    for file in sample_path("demos").rglob("*")
    if file.is_file()
}


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, body = unquote(urlparse(self.path).path), None
        self.server.asked.append(path)
        if path.startswith("/api/datasets/me/arm/tree"):
            listed = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": name} for name, file in FILES.items()
            ]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/datasets/me/arm"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "me/arm", "sha": REVISION, "siblings": siblings}).encode()
        elif (name := path.removeprefix(f"/datasets/me/arm/resolve/{REVISION}/")) in FILES.keys() - self.server.lost:
            body = FILES[name].read_bytes()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        url, server.asked, server.lost = f"http://127.0.0.1:{server.server_port}", [], set()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("ROBOSTAGE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_is_used_only_when_whole_and_is_made_once(server):
    server.lost = {max(FILES)}
    with pytest.raises(DatasetError, match="same command goes on"):
        open_dataset("me/arm")
    server.lost = set()
    assert open_dataset("me/arm").fingerprint() == open_dataset(sample_path("demos")).fingerprint()
    server.asked.clear()
    assert open_dataset("me/arm").path.name == "arm" and not server.asked


def test_a_mistyped_path_is_never_looked_up(server, tmp_path):
    (tmp_path / "me").mkdir()
    with pytest.raises(DatasetError, match="that path does not exist"):
        open_dataset("me/arm")
    assert CliRunner().invoke(main, ["preprocess", "run", "--svd-path", "stand-in"]).exit_code == 1
    assert not server.asked


@pytest.mark.parametrize(
    "command",
    [
        "info me/arm",
        "convert me/arm out --episodes 0",
        "preprocess run --dataset me/arm --output-dir out --svd-path stand-in --episodes 0",
        "pbrl build --dataset-1 me/arm --output-dir out --sequence-length 4 --num-queries 4",
        "train ablate --train-config pi05_tiny --data-root me/arm --project-root out --only range_base --stage norm",
        "train run pi05_tiny --exp-name a --data.repo-id me/arm --num-train-steps 1 --batch-size 2 --no-wandb-enabled",
    ],
    ids=lambda command: command.split(" me/arm")[0],
)
def test_commands_take_a_name(server, tmp_path, command):
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 0, result.output
    assert (tmp_path / "cache/datasets/me/arm/meta/info.json").is_file()
