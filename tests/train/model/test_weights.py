import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import _pi05_reference as oracle
from robostage.core.errors import RobostageError
from robostage.train.model import Pi05Config, WeightsError, build_model, check_base_weights
from tests.train.model.support import NARROW, narrow, scrambled_model

LAYER = "paligemma_with_expert.paligemma.model.language_model.layers"


@pytest.fixture
def file(tmp_path):
    weights = oracle.random_weights(oracle.empty_reference(NARROW))
    return oracle.save_published(weights, tmp_path / "base", "openpi") / "model.safetensors"


def rewrite(file, change):
    other = file.with_name("changed.safetensors")
    save_file({key: value.clone() for key, value in change(load_file(file)).items()}, other)
    return other


def renamed(old, new):
    return lambda weights: {key.replace(old, new): value for key, value in weights.items()}


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {f"model.{key}": value for key, value in weights.items()},
        renamed("paligemma.lm_head", "paligemma.model.language_model.embed_tokens"),
        lambda weights: weights | renamed("paligemma.lm_head", "paligemma.model.language_model.embed_tokens")(weights),
        lambda weights: weights | {"paligemma_with_expert.gemma_expert.lm_head.weight": torch.ones(340, 32)},
        renamed("vision_model.", ""),
        renamed("time_mlp", "action_time_mlp"),
    ],
    ids=["lerobot", "embedding only", "embedding and head", "expert head", "flat vision tower", "old time names"],
)
def test_ordinary_spellings_load_alike(file, change):
    expected = build_model(NARROW, file.parent).state_dict()
    torch.testing.assert_close(build_model(NARROW, rewrite(file, change)).state_dict(), expected, atol=0, rtol=0)


def test_only_speed_and_track_parameters_start_fresh(file):
    config = narrow(speed_integration="modulation", track_head_dim=6)
    fresh = check_base_weights(config, file).fresh
    assert {name.split(".")[0] for name in fresh} == {"speed_modulation", "track_head"}
    from_seed, from_file = build_model(config, seed=5).state_dict(), build_model(NARROW, file).state_dict()
    expected = from_file | {name: from_seed[name] for name in fresh}
    torch.testing.assert_close(build_model(config, file, seed=5).state_dict(), expected, atol=0, rtol=0)


def test_a_stage_starts_from_the_one_before(tmp_path):
    tracks = Pi05Config.tiny(track_head_dim=78)
    earlier = scrambled_model(tracks).state_dict()
    save_file(earlier, tmp_path / "model.safetensors")
    torch.testing.assert_close(build_model(tracks, tmp_path).state_dict(), earlier, atol=0, rtol=0)
    base = check_base_weights(Pi05Config.tiny(), tmp_path)
    assert base.layout == "robostage"
    assert set(base.dropped) == {name for name in earlier if name.startswith("track_head.")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if "lm_head" not in k}, "embed_tokens.weight is missing"),
        (lambda w: {k: v for k, v in w.items() if k != f"{LAYER}.2.mlp.up_proj.weight"}, "up_proj.weight is missing"),
        (lambda w: w | {"state_proj.weight": torch.ones(2)}, "state_proj.weight is not part of this model"),
        (lambda w: w | {"action_in_proj.weight": torch.ones(32, 7)}, r"has shape \(32, 7\), not \(32, 32\)"),
        (lambda w: w | {"action_in_proj.weight": torch.ones(32, 32, dtype=torch.int8)}, "stored as I8"),
        (lambda w: w | {"time_mlp_in.bias": torch.tensor([0.0, torch.nan] * 16)}, "time_mlp_in.bias in .* NaN"),
    ],
)
def test_weights_that_do_not_fit_are_refused(file, change, message):
    with pytest.raises(WeightsError, match=message):
        build_model(NARROW, rewrite(file, change))


@pytest.mark.parametrize("config", [narrow(depth=2), narrow(depth=4), Pi05Config.tiny(), Pi05Config()])
def test_weights_of_another_size_are_refused_from_the_header(file, config):
    with pytest.raises(WeightsError, match="does not fit this model"):
        check_base_weights(config, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "cut short"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: torch.save({}, file), "never loaded"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: file.unlink(), "has no model.safetensors"),
        (lambda file: (file.unlink(), file.with_name("params").mkdir()), "JAX"),
        (lambda file: file.parent.rename(file.parent.with_name("moved")), "do not exist"),
    ],
)
def test_a_damaged_file_is_an_error_and_never_random_weights(file, damage, message):
    damage(file)
    with pytest.raises(RobostageError, match=message):
        build_model(NARROW, file.parent)


def test_a_seed_fixes_the_start_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (build_model(NARROW, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.text.words.weight, other.text.words.weight)
    assert torch.equal(torch.get_rng_state(), state)
