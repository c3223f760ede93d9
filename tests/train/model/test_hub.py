"""Pushing, against a mock of the Hub's HTTP interface on loopback. The export itself is tested in test_export.py."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import ModelCard, constants

from robostage.train import Policy
from robostage.train.export import hub
from tests.train.training.support import folder_of, run, small_config


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/api/models/me/arm") and self.server.private is None:
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
        elif self.path.startswith("/api/models/me/arm"):
            self._reply({"id": "me/arm", "private": self.server.private})
        else:
            self._reply({"name": "me"} if self.path == "/api/whoami-v2" else None)

    def do_POST(self):
        body, state = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            state.created.append(json.loads(body))
            if state.private is None:
                state.private = state.created[-1].get("private") or state.created[-1].get("visibility") == "private"
            self._reply({"url": f"{state.url}/me/arm"})
        elif self.path.endswith("/preupload/main"):
            paths = [file["path"] for file in json.loads(body)["files"]]
            self._reply({"files": [{"path": path, "uploadMode": state.mode, "shouldIgnore": False} for path in paths]})
        elif self.path.endswith("/info/lfs/objects/batch"):
            error = {"code": 422, "message": "over the storage limit"}
            self._reply({"objects": [one | {"error": error} for one in json.loads(body)["objects"]]})
        elif self.path == "/api/models/me/arm/commit/main" and state.may_write:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            state.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self._reply({"commitUrl": f"{state.url}/me/arm/commit/1", "commitOid": "1"})
        else:
            self._reply({} if self.path == "/api/validate-yaml" else None)

    def _reply(self, content):
        allowed = content is not None and self.headers.get("Authorization") == "Bearer made-up"
        body = json.dumps(content if allowed else {"error": "refused"}).encode()
        self.send_response(200 if allowed else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.url, server.created, server.may_write = f"http://127.0.0.1:{server.server_port}", [], True
        server.mode, server.private, server.files = "regular", None, {}
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def checkpoint(libero_dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    run(small_config(libero_dataset, num_train_steps=1), root)
    return folder_of(root)


@pytest.fixture
def exports(monkeypatch):
    """A full-size export is 7 GB, so this writes the few files that pushing treats specially."""

    def export(checkpoint, out, **settings):
        made.append(out)
        (out / "tokenizer").mkdir(parents=True)
        (out / "tokenizer/tokenizer.json").write_text("{}")
        (out / "model.safetensors").write_bytes(b"\0weights")
        steps = [{"config": {}}, {"config": {"tokenizer_name": str(out / "tokenizer")}}]
        (out / "policy_preprocessor.json").write_text(json.dumps({"steps": steps}))

    made = []
    monkeypatch.setattr(hub, "export_checkpoint", export)
    return made


def test_a_failed_push_keeps_the_export_and_the_next_sends_it_with_a_card(server, checkpoint, exports, tmp_path):
    server.may_write = False
    with pytest.raises(hub.HubError, match="Nothing was pushed to me/arm.*same command"):
        hub.export_to_hub(checkpoint, tmp_path / "out", "me/arm")
    server.may_write = True
    assert hub.export_to_hub(checkpoint, tmp_path / "out", "me/arm") == f"{server.url}/me/arm"

    assert len(exports) == 1 and "private" in json.dumps(server.created[-1])
    assert set(server.files) == {"README.md", "model.safetensors", "policy_preprocessor.json", "tokenizer.json"}
    assert server.files["model.safetensors"] == b"\0weights" and b'"me/arm"' in server.files["policy_preprocessor.json"]
    assert not any(str(tmp_path.parent).encode() in content for content in server.files.values())
    card = ModelCard(server.files["README.md"].decode())
    assert card.data.pipeline_tag == "robotics"
    for text in ("tiny stand-in", "`lift the cube`", "1 2; told by text", "gripper 6 (two-valued gripper)", "Held-out"):
        assert text in card.text


def test_a_large_file_that_is_refused_is_explained(server, checkpoint, exports, tmp_path, monkeypatch):
    server.mode = "lfs"
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with pytest.raises(hub.HubError, match="Nothing was pushed.*over the storage limit.*same command"):
        hub.export_to_hub(checkpoint, tmp_path / "out", "me/arm")


def test_a_refused_login_costs_no_export(server, checkpoint, exports, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(hub.HubError, match="hf auth login"):
        hub.export_to_hub(checkpoint, tmp_path / "out", "me/arm")
    assert not exports and not server.created


def test_a_public_repository_gets_nothing_unless_that_is_asked_for(server, checkpoint, exports, tmp_path):
    server.private = False
    for name in ("me/arm", "arm"):
        with pytest.raises(hub.HubError, match="exists and is public"):
            hub.export_to_hub(checkpoint, tmp_path / "out", name)
    assert not exports and not server.files
    hub.export_to_hub(checkpoint, tmp_path / "out", "me/arm", private=False)
    assert "model.safetensors" in server.files


def test_all_of_the_exports_own_files_go_up_and_nothing_else(server, checkpoint, libero_dataset, tmp_path):
    run_copy, out = shutil.copytree(checkpoint, tmp_path / "run"), tmp_path / "out"
    (run_copy / "1/notes.txt").write_text("private")
    server.may_write = False
    with pytest.raises(hub.HubError):
        hub.export_to_hub(run_copy, out, "me/arm", format="lerobot-plugin", dataset=libero_dataset)
    own, server.may_write = {file.name for file in out.glob("[!.]*") if file.is_file()}, True
    for stray in (".env", "stray.txt"):
        (out / stray).write_text("private")
    weights = (out / "model.safetensors").rename(tmp_path / "weights")
    with pytest.raises(hub.HubError, match="(?s)missing or changed.*model.safetensors"):
        hub.export_to_hub(run_copy, out, "me/arm", format="lerobot-plugin", dataset=libero_dataset)
    assert not server.files
    weights.rename(out / "model.safetensors")
    hub.export_to_hub(run_copy, out, "me/arm", format="lerobot-plugin", dataset=libero_dataset)
    assert set(server.files) == own and "notes.txt" not in own
    assert not any(str(tmp_path.parent).encode() in content for content in server.files.values())
    (tmp_path / "fetched").mkdir()
    for name, content in server.files.items():
        (tmp_path / "fetched" / name).write_bytes(content)
    assert Policy.load(tmp_path / "fetched").metadata["cameras"] == Policy.load(checkpoint).metadata["cameras"]
