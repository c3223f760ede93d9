import http.server
import threading

import pytest
from click.testing import CliRunner

from robostage.core.doctor import machine
from robostage.core.doctor.hub import check_hub_file
from robostage.core.main import main


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "advice"),
    [
        (None, "13.0", "Install NVIDIA's driver"),
        ("470.82", "12.6", "525 or newer"),
        ("550.54.15", "13.0", "TORCH_BACKEND=cu126"),
        ("580.65", None, "TORCH_BACKEND=default"),
        ("550.54.15", "12.8", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_reason_for_no_gpu_has_its_remedy(driver, torch_cuda, advice):
    assert advice in machine.judge_gpu(driver, torch_cuda, []).remedy
    assert not machine.judge_gpu(driver, torch_cuda, ["H100"]).remedy


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Leaves on the PATH only the shell scripts that a test writes."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return write


def test_an_engine_that_cannot_pass_the_gpu_through(programs):
    programs("nvidia-smi", "echo 580.65.06")
    programs("docker", '[ "$1" != run ]')
    assert "Container Toolkit" in list(machine.check_containers())[-1].remedy
    programs("docker", "true")
    assert "sees the GPUs" in list(machine.check_containers())[-1].finding


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    class Refuse(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: f"http://127.0.0.1:{server.server_port}/file")
        check = check_hub_file("Tokenizer", "example/gated", "file", "Or give a file.")
        server.shutdown()
    assert "HTTP 403" in check.finding and "HF_TOKEN" in check.remedy


def test_the_command_reports_every_part_and_strict_fails_on_a_gap(tmp_path, programs):
    (tmp_path / "file").touch()
    words = ["doctor", "--no-models", "--project-root", str(tmp_path / "file" / "out")]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0
    assert all(part in result.output for part in ("GPU:", "Containers:", "Renderer:", "gap  Disk:"))
    assert CliRunner().invoke(main, [*words, "--strict"]).exit_code == 1
