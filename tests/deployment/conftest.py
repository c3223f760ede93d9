import json
from pathlib import Path

import numpy as np
import pytest


def results_under(root):
    """The numbers that the three stages left under a project's root, by name."""
    import torch
    from safetensors.numpy import load_file

    found = {}
    for file in sorted(Path(root).rglob("*")):
        name = str(file.relative_to(root))
        if file.suffix == ".pt":
            found[name] = torch.load(file, weights_only=True).numpy()
        elif file.name == "model.safetensors":
            found |= {f"{name}/{key}": value for key, value in load_file(file).items()}
        elif file.name == "pairs.npz":
            found |= {f"{name}/{key}": value for key, value in np.load(file).items()}
        elif file.name == "stat.json":
            found[name] = np.array(list(json.loads(file.read_text()).values()))
    return found


@pytest.fixture(scope="session")
def assert_same_results():
    def compare(root, reference):
        found, expected = results_under(root), results_under(reference)
        assert expected and found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name)

    return compare
