"""The loop that `check_servers.py` runs in each server's environment."""

import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

Serve = Callable[[str, str | None, Tensor], Tensor]
"""Returns a server's logits, given a model's folder, an adapter's folder or None, and token ids."""


@torch.no_grad()
def serve_jobs(serve: Serve) -> None:
    """Writes to the file named second how far the server is from each job in the file named first."""
    jobs_file, outcomes_file = map(Path, sys.argv[1:])
    outcomes = {}
    for name, job in json.loads(jobs_file.read_text()).items():
        print(f"==== {name}", flush=True)
        expected = load_file(job["expected"])
        try:
            logits = serve(job["model"], job["adapter"], expected["ids"])
            outcomes[name] = {"gap": (logits - expected["logits"]).abs().max().item()}
        except Exception as error:
            traceback.print_exc()
            outcomes[name] = {"error": f"{type(error).__name__}: {error}".strip().splitlines()[0][:160]}
    outcomes_file.write_text(json.dumps(outcomes, indent=1))
