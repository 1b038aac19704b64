"""What the tests of the pool run in its processes. It imports no torch, so that they start quickly."""

import logging
import os
import sys
import time
from pathlib import Path

from prebake._processes import report_progress


class Fussy(Exception):
    """Pickles, but does not unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def echo(value):
    return value


def fail_fussily():
    raise Fussy("this", "that")


def count_to(last):
    for number in range(1, last + 1):
        report_progress(number)
    return "counted"


def has_imported(module):
    return module in sys.modules


def chatter():
    print("printed")  # noqa: T201
    logging.getLogger("prebake").warning("warned")
    return sys.stdin.read()


def work_until_stopped(sealed):
    try:
        report_progress(os.getpid())
        for _ in range(6000):  # on Windows a signal does not end a sleep
            time.sleep(0.01)
    finally:
        report_progress(0)
        Path(sealed).touch()
