#!/usr/bin/env bash
# Runs the tests marked `long`, which scripts/test.sh leaves out. Arguments go to pytest.
exec "$(dirname "$0")/../scripts/test.sh" -m long "$@"
