"""Starts processes by forking a server that has torch imported, since a fresh interpreter takes seconds to import it.

A launcher that is started here, torchrun or our own, forks its ranks too. A forked process skips Python's start-up and
shutdown, so a test of either, or of what gets imported, needs `tests.helpers.command` instead.
"""

import importlib
import os
import runpy
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import wait

import psutil

from tests.process_setup import set_up_process
from tests.ranks import fork_server

# Starting a process reads the exit status of the others, and a status can be read only once.
_STATUS_LOCK = threading.Lock()


class ForkedProcess(psutil.Process):
    """A process that runs `function(*args)` and appends its output to `log`. It has the methods of a Popen."""

    def __init__(self, function, args, log, environment, prepare=None):
        log.touch()
        self._child = fork_server().Process(target=_run, args=(function, args, log, dict(environment), prepare))
        with _STATUS_LOCK:
            self._child.start()
        super().__init__(self._child.pid)

    def poll(self):
        with _STATUS_LOCK:
            return self._child.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        """Returns the exit status, or None if the process still runs after `timeout` seconds."""
        wait([self._child.sentinel], timeout)
        return self.poll()

    def kill(self):
        with _STATUS_LOCK:
            self._child.kill()


def start_python(arguments, log, environment, prepare=None):
    """Starts what `python ARGUMENTS` would run: `-m MODULE ...`, `-c CODE ...` or `SCRIPT ...`."""
    return ForkedProcess(_python_that_forks_ranks, [list(map(str, arguments))], log, environment, prepare)


def _run(function, args, log, environment, prepare):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also if the tests run under nohup
    _set_environment(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    set_up_process()
    function(*args)


def _set_environment(environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again


def _python_that_forks_ranks(arguments):
    torchruns = importlib.import_module(
        "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
    )
    subprocess.Popen = torchruns.Popen = _ForkingPopen
    _python(arguments)


def _python(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class _ForkingPopen(subprocess.Popen):
    """A Popen that forks in place of running `python -u ...`, which is how both launchers start a rank."""

    def __init__(self, args, *rest, **options):
        self._options = options
        super().__init__(args, *rest, **options)

    def _execute_child(self, args, *rest):
        if not isinstance(args, list | tuple) or list(args[:2]) != [sys.executable, "-u"]:
            return super()._execute_child(args, *rest)
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(self._run_rank(list(args[2:])))
        self._child_created = True

    def _run_rank(self, arguments):
        try:
            if self._options.get("start_new_session"):
                os.setsid()
            _set_environment(self._options["env"])
            _drop_what_exec_would()
            sys.stdout.reconfigure(line_buffering=True)
            _python(arguments)
        except SystemExit as stop:
            return stop.code or 0
        except BaseException:
            traceback.print_exc()
            return 1
        return 0


def _drop_what_exec_would():
    """Drops the launcher's signal handlers and sockets."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    with open(os.devnull) as null:
        for entry in os.scandir("/dev/fd"):
            if stat.S_ISSOCK(entry.stat().st_mode):
                os.dup2(null.fileno(), int(entry.name))  # the number stays taken, since some object still owns it
