#!/usr/bin/env bash
# Runs 1,000 seeded sequences of tests/mirror/shared_bucket.py, half on each of two cores, and prints what they met.
set -euo pipefail
cd "$(dirname "$0")/.."
printf '%s 500\n' 1000 1500 | xargs --max-procs=2 --max-args=2 .venv/bin/python -m tests.mirror.shared_bucket
