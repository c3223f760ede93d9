"""Each release's flags, names, presets, Make targets and routes still work. More of each may be added."""

import re
import urllib.request
from pathlib import Path

import click
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from robostage.train import Policy
from robostage.train.serving import PolicyServer
from tests.compat import interface, jobs, readings
from tests.compat.comparing import regressions, released
from tests.compat.storage import RELEASES, restore

REPOSITORY = Path(__file__).parents[2]
# These now follow from the dataset, and a run records what it found.
SETTLED = ("held_out_share", "relative_actions", "tracking_lag")
FROM_THE_DATA = {f"robostage.train.data:DataConfig {name}" for name in SETTLED}
# Defaults changed on purpose since each release, as "train eval: --starts" or "robostage.sim:RecordSettings episodes".
# Before adding one, make sure that a job which was stopped under the old default still resumes with it.
CHANGED_DEFAULTS = {
    "v0.1.0": {
        # A full-size model on a GPU is compiled unless this is None. Checkpoints do not record it.
        "train run: --model.pytorch-compile-mode",
        "robostage.train:RunOptions compile_mode",
        # A finished folder keeps the encoder that it recorded. An unfinished one holds no labels.
        "pbrl build: --feature-extractor",
        *FROM_THE_DATA,
    },
    "e7f62e0": {
        # A loop that has begun keeps its method, and a preference run resumes corrected.
        "train improve: --method",
        *(f"train {command}: --pairs.beta" for command in ("run", "bench")),
        *FROM_THE_DATA,
    },
}
# Fields that no manual showed, and whose only use was to keep a wrong result of release 0.1.
REMOVED_FIELDS = {"robostage.train.data:DataConfig": "version", "robostage.train.retime:RetimeSettings": "raw_switches"}
# Presets' settings that have changed. A run that has begun keeps the value that it recorded.
CHANGED_IN_PRESETS = ("data/version", "data/chunk_steps", "pairs/beta", *(f"data/{name}" for name in SETTLED))
# Values that were removed on purpose, each with its upgrade step in the changelog.
REMOVED_VALUES = {"train improve: --controls": ("best_demonstrations", "rewards")}
# Methods that no manual showed.
REMOVED_NAMES = ("robostage.train.data:Demonstrations.evidence",)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


def read_as(param, words):
    value = interface.plain(param.type.convert(",".join(words.split()), param, None))
    return [value] if param.multiple else value


def shown_default(param):
    """A flag that is made from a settings class leaves its default to that class, and shows it in its help."""
    shown = re.search(r"\[default: (.*)\]$", param.help or "")
    return shown and read_as(param, shown[1])


def flag_faults(command, flag, old, default_may_change):
    param = interface.parameters(command).get(flag)
    if param is None:
        yield "is gone"
        return
    if param.required and not old["required"]:
        yield "is now required"
    if old.get("many") and param.nargs != -1:
        yield "no longer takes several values"
    default = interface.value_of(command, flag)
    if default is None and (old["default"] or (old["type"] in ("integer", "float") and old["default"] == 0)):
        default = shown_default(param)
    if (default or None) != (old["default"] or None) and not default_may_change:
        yield f"had the default {old['default']!r} and has {default!r}"
    for example, value in old.get("parses", {}).items():
        if example == "word" and isinstance(param.type, click.Choice):
            continue  # the parser now refuses what the command used to refuse later
        words = [flag, *example.split()]
        if not interface.accepts(command, words):
            yield f"refuses {example!r}"
        elif example and value is not None and (now := read_as(param, example)) != value:
            yield f"read {example!r} as {value!r} and reads it as {now!r}"


def test_flags(release):
    commands, flags, faults = interface.commands(), released(release, "flags"), []
    for name, old_flags in flags.items():
        words, flag = name.split(": ")
        changed = name in CHANGED_DEFAULTS[release.name]
        for value in REMOVED_VALUES.get(name, ()):
            del old_flags["parses"][value]
        faults += [f"{name} {fault}" for fault in flag_faults(commands[words], flag, old_flags, changed)]
    for words in {name.split(": ")[0] for name in flags}:
        known = [param for flag, param in interface.parameters(commands[words]).items() if f"{words}: {flag}" in flags]
        faults += [f"{words} needs {new.name}" for new in commands[words].params if new.required and new not in known]
    assert not faults, "\n".join(faults)


def signature_faults(path, old, new, changed_defaults=()):
    """Why a call that `old` allowed would fail under `new`, or mean something else."""
    by_name, kinds = {name: (kind, default) for name, kind, default in new}, {kind for _, kind, _ in new}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("var_"):
            if kind not in kinds:
                yield f"no longer takes any {name}"
        elif name not in by_name:
            yield f"has lost {name}"
        elif kind != "keyword_only" and [name, kind] not in [one[:2] for one in new[place : place + 1]]:
            yield f"has moved {name}"
        elif default not in (interface.NO_DEFAULT, by_name[name][1]) and f"{path} {name}" not in changed_defaults:
            yield f"had the default {name}={default!r} and has {by_name[name][1]!r}"
    for name, kind, default in new:
        if default == interface.NO_DEFAULT and not kind.startswith("var_") and name not in [one[0] for one in old]:
            yield f"needs the new argument {name}"


def test_names(release):
    faults = []
    for path, old in released(release, "names").items():
        if path in (*map(".".join, REMOVED_FIELDS.items()), *REMOVED_NAMES):
            continue
        old = old and [parameter for parameter in old if parameter[0] != REMOVED_FIELDS.get(path)]
        try:
            new = interface.describe_signature(interface.resolve(path))
        except (ImportError, AttributeError) as error:
            faults.append(f"{path} is gone: {error}")
            continue
        if old is not None:
            changed = CHANGED_DEFAULTS[release.name]
            faults += [f"{path} {fault}" for fault in signature_faults(path, old, new or [], changed)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("new", "faulty"),
    [
        (lambda a, b=1, added=0, *, c=2: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, added=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, b=1, *, renamed=2: None, True),
        (lambda a, b=1, *, c=2, added: None, True),
    ],
)
def test_the_check_of_signatures_tells_a_break_from_an_addition(new, faulty):
    old = interface.describe_signature(lambda a, b=1, *, c=2: None)
    assert any(signature_faults("f", old, interface.describe_signature(new))) == faulty


def test_presets_and_experiments(release):
    """A full-size run is too large for a fixture. Its command resumes it only while its preset means the same."""
    changes = regressions(released(release, "presets"), interface.presets())
    assert not [line for line in changes if line.split()[0].split("/", 2)[2] not in CHANGED_IN_PRESETS]


def test_make(release):
    old = released(release, "make")
    makefile = (REPOSITORY / "Makefile").read_text()
    assert not [target for target in old.pop("targets") if f"\n{target}:" not in makefile]
    assert not [script for script in old.pop("scripts") if not (REPOSITORY / "scripts" / script).exists()]
    scripts = "".join(script.read_text() for script in REPOSITORY.glob("[ts]*/*.sh"))
    assert not [variable for variable in old.pop("script_variables") if variable not in scripts]
    for line, passed in old.items():
        words = interface.dry_run(REPOSITORY, line)
        for part in passed:
            assert any(words[place : place + len(part)] == part for place in range(len(words))), (line, part)


def test_server(release, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    restore(release / "finished", tmp_path, tmp_path)
    policy = Policy.load(jobs.run_folder_of(tmp_path, "training"), device="cpu")
    with PolicyServer(policy, port=0) as server:
        with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/healthz") as health:
            assert health.read().strip() == b"OK"
        client = WebsocketClientPolicy("127.0.0.1", server.port)
        assert not regressions(released(release, "server"), interface.plain(client.get_server_metadata()))
        for speed in ({"speed": 0.75}, {"speed_label": "0p75x"}):
            reply = client.infer(readings.request(tmp_path) | speed)
            assert (reply["actions"].shape, reply["speed"]) == ((10, 7), 0.75)
            assert reply["server_timing"]["infer_ms"] > 0
