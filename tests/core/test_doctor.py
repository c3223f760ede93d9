import http.server
import resource
import subprocess
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from robostage.core.doctor import gpu, machine
from robostage.core.doctor.hub import check_hub_file
from robostage.core.doctor.infiniband import check_infiniband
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
    assert advice in gpu.judge_gpu(driver, torch_cuda, []).remedy
    assert not gpu.judge_gpu(driver, torch_cuda, ["H100"]).remedy


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Leaves on the PATH only the shell scripts that a test writes."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("driver", "capabilities", "backend"),
    [
        (535, [8.0], "cu126"),
        (570, [9.0], "cu126"),
        (570, [12.0], "cu128"),
        (575, [8.6, 10.0], "cu128"),
        (580, [10.0], "default"),
        (580, [7.5], "default"),
        (580, [9.0, 7.0], "cu126"),
    ],
)
def test_setup_and_the_doctor_choose_a_build_that_runs_the_cards(tmp_path, driver, capabilities, backend):
    from torch.cuda import PYTORCH_RELEASES_CODE_CC, _code_compatible_with_device

    cards = "\\n".join(map(str, capabilities))
    script = f'#!/bin/sh\ncase "$1" in *driver*) echo {driver}.10.01 ;; *) printf "{cards}\\n" ;; esac\n'
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)

    def choose(*installed, **variables):
        command = [Path(__file__).parents[2] / "tools/torch_backend.sh", *installed]
        environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"} | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()

    assert choose() == choose("default") == gpu.best_backend(driver, capabilities) == backend
    assert choose("cpu") == choose(TORCH_BACKEND="cpu") == "cpu"
    assert choose("cu126") == (backend if max(capabilities) >= 10 else "cu126")
    cuda = {"cu126": "12.6", "cu128": "12.8", "default": "13.0"}[backend]
    for capability in capabilities:
        assert any(_code_compatible_with_device(round(capability * 10), cc) for cc in PYTORCH_RELEASES_CODE_CC[cuda])
    assert not gpu.judge_gpu(f"{driver}.10", cuda, ["card"], capabilities).remedy


def test_a_card_that_torch_sees_and_cannot_run_is_a_gap():
    assert "TORCH_BACKEND=cu128" in gpu.judge_gpu("570.86", "12.6", ["B200"], [10.0]).remedy
    assert "TORCH_BACKEND=cu126" in gpu.judge_gpu("580.65", "13.0", ["V100"], [7.0]).remedy


def test_each_thing_that_keeps_nccl_off_infiniband_is_a_gap(tmp_path, monkeypatch):
    def remedies():
        return [check.remedy for check in check_infiniband(tmp_path / "adapters", tmp_path)]

    monkeypatch.delenv("NCCL_IB_DISABLE", raising=False)
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**23, 2**23))
    assert remedies() == []
    (tmp_path / "adapters/mlx5_0").mkdir(parents=True)
    assert "--device /dev/infiniband" in remedies()[0]
    (tmp_path / "uverbs0").touch()
    assert "libibverbs1" in remedies()[0]
    monkeypatch.setattr("ctypes.util.find_library", lambda name: "libibverbs.so.1")
    assert "memlock" in remedies()[0]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    assert remedies() == [""]


def test_a_docker_that_cannot_build_the_images(programs):
    programs("docker", "true")
    assert "docker-buildx" in next(machine.check_containers()).remedy
    programs("docker", "echo --secret")
    assert not next(machine.check_containers()).remedy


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
