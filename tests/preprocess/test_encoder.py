"""The GPU path's decisions, tried on the CPU; the tests that need CUDA skip without it."""

import threading

import numpy as np
import pytest
import torch

from robostage.core import RobostageError
from robostage.preprocess.encoding.encoder import Encoder, Speedups, posterior_error
from robostage.preprocess.encoding.vae import load_vae
from robostage.preprocess.reading.threads import interleave
from tests.preprocess.support import LENGTHS, assert_same_dataset, convert, latents, pictures

CPU = torch.device("cpu")
FRAMES = pictures(0, 11, (192, 320))
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(scope="module")
def exact():
    return Encoder(load_vae("stand-in"), CPU, 32).encode(FRAMES)


def vae_with(hook):
    """The stand-in, with `hook` applied to its output."""
    vae = load_vae("stand-in")
    vae.model.quant_conv.register_forward_hook(lambda _, __, moments: hook(moments))
    return vae


@pytest.mark.parametrize("asynchronous", [False, True])
def test_batches_are_full_across_episodes(tmp_path, rlds_root, reference, monkeypatch, asynchronous):
    events = []

    class Recording(Encoder):
        def start(self, pieces):
            self.__class__.asynchronous = False  # there is no pinned memory here
            result = super().start(pieces)
            self.__class__.asynchronous = asynchronous
            events.append(sum(map(len, pieces)))
            return lambda: events.append("collected") or result()

    monkeypatch.setattr("robostage.preprocess.run.Encoder", Recording)
    convert(rlds_root, tmp_path / "out", vae_batch_size=25)
    assert [size for size in events if size != "collected"] == [25, 25, 25, 2 * sum(LENGTHS) - 75]
    assert events[:3] == ([25, 25, "collected"] if asynchronous else [25, "collected", 25])
    assert_same_dataset(tmp_path / "out", reference)


def test_running_out_of_memory_halves_the_batch_and_loses_no_frame(exact, capsys):
    def fit_three(moments):
        if len(moments) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    encoder = Encoder(vae_with(fit_three), CPU, 32)
    np.testing.assert_allclose(encoder.encode(FRAMES), exact, atol=1e-5)
    assert encoder.batch_size == 2 and "batches of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [(torch.OutOfMemoryError(), RobostageError, "a single frame"), (RuntimeError("a bug"), RuntimeError, "a bug")],
)
def test_no_memory_at_all_and_other_errors_stop_the_encoder(error, raised, message):
    def fail(moments):
        raise error

    with pytest.raises(raised, match=message):
        Encoder(vae_with(fail), CPU, 4).encode(FRAMES[:4])


@pytest.mark.parametrize(("factor", "kept"), [(1.0, True), (1.03, False), (float("nan"), False)])
def test_half_precision_is_kept_only_within_one_percent(exact, capsys, factor, kept):
    vae = vae_with(lambda moments: moments * factor if moments.dtype == torch.float16 else None)
    encoder = Encoder(vae, CPU, 32, Speedups(half=True))
    error = posterior_error(encoder.encode(FRAMES[:1]), exact[:1])
    assert encoder.half == kept and (1e-5 < error < 0.01 if kept else error < 1e-5)
    assert ("Using half" if kept else "Not using half") in capsys.readouterr().err


def test_a_later_batch_that_overflows_is_encoded_in_float32(exact):
    vae = vae_with(lambda moments: moments * np.inf if moments.dtype == torch.float16 and len(moments) == 2 else None)
    encoder = Encoder(vae, CPU, 32, Speedups(half=True))
    encoder.encode(FRAMES[:1])
    assert encoder.half
    np.testing.assert_allclose(encoder.encode(FRAMES[:2]), exact[:2], atol=1e-5)


def test_the_encoder_compiles_as_one_graph_for_one_shape(exact, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda network, **options: compile(network, backend=backend, **options))
    encoder = Encoder(load_vae("stand-in"), CPU, 4, Speedups(compile=True))
    np.testing.assert_allclose(encoder.encode(FRAMES), exact, atol=1e-5)
    np.testing.assert_allclose(encoder.encode(FRAMES[:1]), exact[:1], atol=1e-5)
    assert encoder.compiled and len(graphs) == 1


def test_a_compiler_that_fails_costs_only_its_speed(exact, monkeypatch, capsys):
    def broken(frames):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda network, **options: broken)
    encoder = Encoder(load_vae("stand-in"), CPU, 32, Speedups(compile=True))
    np.testing.assert_allclose(encoder.encode(FRAMES), exact, atol=1e-5)
    assert not encoder.compiled and "Failed to find C compiler" in capsys.readouterr().err


def test_readers_wait_for_the_encoder_and_stop_with_it():
    emitted = []

    def produce(item, emit):
        for piece in range(10_000):
            emit(piece)
            emitted.append(piece)

    pieces = interleave(produce, range(100), workers=3, ahead=5)
    next(pieces)
    pieces.close()
    assert len(emitted) <= 1 + 5 + 3
    for thread in threading.enumerate():
        if thread.name == "robostage-reader":
            thread.join(60)
            assert not thread.is_alive()


@needs_cuda
def test_cuda_gives_the_cpus_latents(tmp_path, rlds_root, svd_folder, capsys):
    for device in ("cpu", "cuda"):
        convert(
            rlds_root, tmp_path / device, svd_path=str(svd_folder), device=device, episodes=(0, 2), vae_batch_size=8
        )
    assert "Using the compiled encoder" in capsys.readouterr().err
    on_cpu, on_cuda = (latents(tmp_path / device, "libero_spatial_0002", 2) for device in ("cpu", "cuda"))
    assert (on_cuda - on_cpu).norm() <= 0.01 * on_cpu.norm()


@needs_cuda
def test_cuda_recovers_from_running_out_of_memory(svd_folder):
    frames = np.tile(FRAMES[:8], (32, 1, 1, 1))
    encoder = Encoder(load_vae(svd_folder), torch.device("cuda"), len(frames))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        moments = encoder.encode(frames)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.batch_size < len(frames) and posterior_error(moments[-8:], moments[:8]) < 0.01
