import ast
import functools
import graphlib
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "packages"
PLUGIN = "lerobot_policy_robostage"
MAY_IMPORT = {"core": set(), "sim": {"core"}, "preprocess": {"core"}, "train": {"core", "sim"}, "pbrl": {"core"}}

# A package's folders and loose modules, lowest first. Each imports only from the rows above its own, so two that share
# a row do not know of each other.
FOLDER_ORDER = {
    "pbrl": (
        "segments",
        "scorers",
        "settings",
        "episodes",
        "encoding",
        "labelling doctor",
        "saving",
        "dataset report",
        "commands",
    ),
    "train": (
        "model retime experiments lerobot_export",
        "tokenizer tracks",
        "data doctor",
        "configs",
        "checkpoint",
        "rollouts",
        "objectives policy export",
        "training serving",
        "evaluation ablation inspection",
        "open_loop improve",
        "report",
        "commands",
    ),
}


@functools.cache
def import_graph():
    """Each of our modules, with those of ours that it imports anywhere: at the top, in a function or for types."""
    files = {
        ".".join(file.relative_to(PACKAGES).with_suffix("").parts[2:]).removesuffix(".__init__"): file
        for file in PACKAGES.glob("*/src/**/*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import, which these tests cannot follow"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in files else node.module for name in names}
    return {module: imported & files.keys() for module, imported in graph.items()}


def loaded_by(code):
    script = f"{code}\nimport sys\nprint(*{{name.partition('.')[0] for name in sys.modules}})"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    return set(printed.splitlines()[-1].split())


@pytest.mark.parametrize("package", sorted(folder.parents[1].name for folder in PACKAGES.glob("*/src/robostage")))
def test_imports_point_one_way(package):
    imports = [names for module, names in import_graph().items() if module.split(".")[:2] == ["robostage", package]]
    used = {name.split(".")[1] for names in imports for name in names}
    assert package in used
    assert used - {package} <= MAY_IMPORT[package]


@pytest.mark.parametrize("package", FOLDER_ORDER)
def test_folders_import_only_lower_ones(package):
    level = {folder: place for place, row in enumerate(FOLDER_ORDER[package]) for folder in row.split()}
    folder_of = {name: name.split(".")[2] for name in import_graph() if name.startswith(f"robostage.{package}.")}
    assert set(folder_of.values()) == set(level), "FOLDER_ORDER must list every folder and loose module, and no other"
    upward = [
        f"{module} imports {name}"
        for module, own in folder_of.items()
        for name in import_graph()[module]
        # The package's own __init__ exports from every level, so nothing inside the package may import it.
        if name == f"robostage.{package}" or (folder_of.get(name, own) != own and level[folder_of[name]] >= level[own])
    ]
    assert not upward, "\n".join(upward)


def test_the_plugin_wraps_train_and_only_it_imports_lerobot():
    imports = [(module, name) for module, names in import_graph().items() for name in names]
    assert {name.split(".")[1] for module, name in imports if PLUGIN in module and PLUGIN not in name} == {
        "core",
        "train",
    }
    assert [module for module, name in imports if PLUGIN in name and PLUGIN not in module] == []
    sources = PACKAGES.glob("*/src/robostage/**/*.py")
    assert [file for file in sources if re.search(r"^\s*(from|import) lerobot", file.read_text("utf-8"), re.M)] == []


def test_the_trainer_the_objectives_and_the_policy_know_no_model_by_name():
    users = re.compile(r"robostage\.train\.(training|objectives|policy|serving|evaluation|data)\b")
    named = [(module, name) for module, names in import_graph().items() for name in names if ".pi05" in name]
    assert [(module, name) for module, name in named if users.match(module)] == []
    sources = (PACKAGES / "train").glob("src/**/*.py")
    imports_pi05 = re.compile(r"^\s*from \S+ import .*\bPi05", re.M)
    folders = {file.parent.name for file in sources if imports_pi05.search(file.read_text("utf-8"))}
    assert folders == {"model", "pi05", "configs", "export"}


def test_the_arms_client_needs_no_torch():
    assert "torch" not in loaded_by("from robostage.train.serving import ActionStream")


def test_no_modules_import_each_other():
    try:
        graphlib.TopologicalSorter(import_graph()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_only_commands_import_from_commands():
    imports = [(module, name) for module, names in import_graph().items() for name in names]
    assert [(module, name) for module, name in imports if ".commands" in name and ".commands" not in module] == []


def test_help_loads_no_heavy_library():
    loaded = loaded_by(
        "import click\n"
        "from robostage.core.main import main\n"
        "def show(command):\n"
        "    context = click.Context(command)\n"
        "    assert command.get_help(context)\n"
        "    for name in command.list_commands(context) if isinstance(command, click.Group) else ():\n"
        "        show(command.get_command(context, name))\n"
        "show(main)"
    )
    assert "robostage" in loaded
    assert not loaded & {"torch", "tensorflow", "mujoco", "matplotlib", "scipy", "pyarrow", "cv2", "zarr", "av"}


def test_models_import_without_lerobot_tensorflow_or_the_simulator():
    loaded = loaded_by("from robostage.train.model import Pi05\nfrom robostage.pbrl import PbrlLowdimDataset")
    assert "torch" in loaded
    assert not loaded & {"lerobot", "tensorflow", "mujoco", "robosuite"}


def test_a_package_imports_its_public_names_only_when_they_are_used():
    assert "numpy" not in loaded_by("import robostage.core, robostage.pbrl, robostage.preprocess, robostage.sim")
    assert "load_pairs" in import_module("robostage.pbrl").__all__
    with pytest.raises(ImportError, match="load_pair"):
        from robostage.pbrl import load_pair  # noqa: F401


def test_every_exported_name_exists():
    modules = [".".join(file.parent.relative_to(PACKAGES).parts[2:]) for file in PACKAGES.glob("*/src/**/__init__.py")]
    exported = [(module, name) for module in map(import_module, modules) for name in getattr(module, "__all__", ())]
    assert len(exported) > 50
    assert [(module.__name__, name) for module, name in exported if not hasattr(module, name)] == []
