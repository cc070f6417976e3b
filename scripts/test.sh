#!/usr/bin/env bash
# Installs everything, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the package again.
.venv/bin/python -m compileall -q megatron_pp tests
# With one worker more than two cores, the cores stay busy while a test waits for a timeout or a server.
# The files run in alphabetical order. xdist's own order leaves all those with a few long, waiting tests for the end.
exec .venv/bin/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@"
