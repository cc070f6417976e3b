"""Times start-up and resume on a tiny dataset, on a sparse one of 10 billion tokens, and on that in 10,000 shards.

python benchmarks/bench_large_dataset.py

The .bin is a sparse file of 20 GB; the index is real, with 10 million documents. Each figure is a whole run of
recipes/tiny.py that trains one step and saves. The resumed run has been moved on to 90% of its first epoch. No run may
have more than 1,024 files open.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness.common import MIB, hardware
from harness.process import measure
from harness.short import parse_with_short_form

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.data.formats.indexed_dataset import INDEX_HEADER, INDEX_MAGIC

RECIPE = Path(__file__).parent.parent / "recipes" / "tiny.py"
DOCUMENT_TOKENS, SEQ_LEN, BATCH_SIZE = 1000, 128, 16
UINT16_CODE = 8


def write_sparse_dataset(prefix: Path, tokens: int, number: int) -> None:
    count = tokens // DOCUMENT_TOKENS
    with open(f"{prefix}.bin", "wb") as file:
        np.array(divmod(number, 256), dtype="<u2").tofile(file)  # no two shards are alike
        file.truncate(2 * tokens)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(INDEX_HEADER.pack(INDEX_MAGIC, 1, UINT16_CODE, count, count + 1))
        np.full(count, DOCUMENT_TOKENS, dtype="<i4").tofile(file)
        (np.arange(count, dtype="<i8") * 2 * DOCUMENT_TOKENS).tofile(file)
        np.arange(count + 1, dtype="<i8").tofile(file)


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def move_on(run: Path, step: int) -> None:
    """Makes the checkpoint of step 1 pass for that of `step`, from which the trainer derives its place in the data."""
    folder = (run / "checkpoints" / "step_1").rename(run / "checkpoints" / f"step_{step}")
    samples = step * BATCH_SIZE
    manifest = Manifest.read(folder)
    manifest.extra["position"].update(step=step, samples=samples, tokens=samples * SEQ_LEN)
    manifest.write(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, default=10_000, help="of the last row")
    args = parse_with_short_form(parser, shards=2000)
    print(f"{hardware()}\n\n| Tokens | Shards | Start-up, s | Peak RSS, MiB | Resume, s | Peak RSS, MiB |")
    print("|---|---|---|---|---|---|")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    measure([sys.executable, RECIPE, "--dry-run"])  # so that the first row does not pay for reading the libraries
    for tokens, shards in ((10**5, 1), (10**10, 1), (10**10, args.shards)):
        with tempfile.TemporaryDirectory() as folder:
            data, run = Path(folder, "data"), Path(folder, "run")
            data.mkdir()
            for number in range(shards):
                write_sparse_dataset(data / f"part_{number}", tokens // shards, number)
            command = [sys.executable, RECIPE, f"data_cfg.paths={data}", f"trainer_cfg.output_dir={run}"]
            command += ["model_cfg.compile=None", "model_cfg.vocab_size=256", f"data_cfg.seq_len={SEQ_LEN}"]
            late_step = int(0.9 * tokens / SEQ_LEN / BATCH_SIZE)
            command += [f"trainer_cfg.global_batch_size={BATCH_SIZE}", f"trainer_cfg.train_iters={2 * late_step}"]
            command.append("trainer_cfg.eval_interval=0")
            cells = []
            for step in (1, late_step + 1):
                if step > 1:
                    move_on(run, late_step)
                drop_from_page_cache(data)
                usage = measure([*command, f"trainer_cfg.exit_at_iter={step}"])
                cells.append(f"{usage.seconds:.1f} | {usage.highest_rss_bytes / MIB:,.0f}")
            lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            assert [line["step"] for line in lines] == [1, late_step + 1], "the run took other steps than these two"
            last = lines[-1]
            assert last["tokens"] == (late_step + 1) * BATCH_SIZE * SEQ_LEN, "the run did not resume where it was put"
        print(f"| {tokens:,} | {shards:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
