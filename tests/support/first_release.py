"""Running code against the first release's own source, in one process, since the model libraries are slow to import.

As a program, this is that process. Each request and each reply is a line of JSON.
"""

import faulthandler
import gc
import io
import json
import os
import subprocess
import sys
import traceback
from contextlib import chdir, contextmanager, redirect_stdout


@contextmanager
def running(source):
    """Gives a function that takes code and its arguments, and returns what the code prints."""
    command = [sys.executable, "-P", __file__, source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(code, *arguments):
            _send([code, os.getcwd(), *map(str, arguments)], process.stdin)
            printed, error = json.loads(process.stdout.readline())
            assert not error, error
            return printed

        try:
            yield run
        finally:
            process.kill()


def _send(message, pipe):
    print(json.dumps(message), file=pipe, flush=True)


def _serve(source):
    sys.path.insert(0, source)
    import prebake

    assert prebake.__file__.startswith(source)
    for line in sys.stdin:
        code, folder, *sys.argv[1:] = json.loads(line)
        error = None
        faulthandler.dump_traceback_later(240, exit=True)
        with chdir(folder), redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, {"prebake": prebake})
            except Exception:
                error = traceback.format_exc()
        gc.collect()  # that release has no other way to let go of a cache's files
        faulthandler.cancel_dump_traceback_later()
        _send([printed.getvalue(), error], sys.stdout)


if __name__ == "__main__":
    _serve(sys.argv[1])
