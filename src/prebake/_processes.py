"""A Python subprocess that talks over its pipes, and finds the modules that this process does."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

# Whatever it prints goes to standard error, to keep the pipe for its replies.
_MAIN = """import importlib, json, os, sys
sys.path[:], replies = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
importlib.import_module(sys.argv[2]).serve(replies)"""


def start_python(module: str, quiet: bool = False, env: Mapping[str, str] | None = None) -> "subprocess.Popen[bytes]":
    """Runs `module.serve(replies)`."""
    return subprocess.Popen(
        [sys.executable, "-c", _MAIN, json.dumps(list(map(str, sys.path))), module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if quiet else None,
        env=os.environ | (env or {}),
        start_new_session=True,  # Ctrl-C is for the builder, which ends its processes in order
    )
