"""Checking that commands refuse their input before they import torch, which takes seconds."""

import json
import subprocess
import sys

_SCRIPT = """
import json, sys
from click.testing import CliRunner
from robostage.core.main import main

for words, message in json.loads(sys.argv[1]):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code and message in result.output, (words, result.output)
    assert "torch" not in sys.modules, words
"""


def assert_refused_without_torch(cases):
    """Each case is the words after `robostage`, and a part of the error. They run in turn, in one new process."""
    cases = [(list(map(str, words)), message) for words, message in cases]
    done = subprocess.run([sys.executable, "-c", _SCRIPT, json.dumps(cases)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
