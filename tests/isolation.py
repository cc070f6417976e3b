"""Keeps the tests away from the checkout's and the user's folders, so that nothing left there changes a result.

A session gets an empty home folder, and with it empty caches and no credentials. Each test starts in an empty current
folder. Processes that a test starts inherit both. Inductor's cache in the temporary folder is still shared: its entries
are named by their content, and the tests that count compilations choose a folder of their own.
"""

import atexit
import contextlib
import os
import shutil
import site
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).absolute().parent.parent
# These would lead a library back to the user's folders.
_FOLDER_VARIABLES = (
    *(f"XDG_{kind}_HOME" for kind in ("CACHE", "CONFIG", "DATA", "STATE")),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN_PATH", "TORCH_HOME"),
)


def move_to_an_empty_home():
    """Returns the new home. Call this before importing huggingface_hub, which reads its folders at import."""
    home = tempfile.mkdtemp(prefix="megatron_pp_tests_")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for name in _FOLDER_VARIABLES:
        os.environ.pop(name, None)
    # Child processes must still find this checkout and the user's packages, from any current folder.
    paths = [str(CHECKOUT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(dict.fromkeys(map(os.path.abspath, paths))),
        PYTHONUSERBASE=site.getuserbase(),
        XDG_CACHE_HOME=os.path.join(home, ".cache"),
        HOME=home,
    )
    return home


def in_an_empty_folder(home):
    """The folder stays until the session ends, because a process that outlives the test may have started in it."""
    return contextlib.chdir(tempfile.mkdtemp(prefix="cwd_", dir=home))
