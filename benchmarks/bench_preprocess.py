"""Times `megatron-pp preprocess` against the tokenizer alone, and measures its memory at two sizes of input.

python benchmarks/bench_preprocess.py [--megabytes 200] [--format jsonl] [--tokenizer NAME]

The text is the standard library's source, in documents of 200 to 8,000 characters, repeated to size. The tokenizer
gets it ready in memory and its results are dropped. The command is timed whole, from before Python starts.
"""

import argparse
import gzip
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet
import tokenizers
import transformers
from backports import zstd
from harness.common import MIB, hardware
from harness.process import measure
from harness.short import parse_with_short_form

from megatron_pp.data.formats.indexed_dataset import IndexedStream
from megatron_pp.data.readers.documents import standard_library_files
from megatron_pp.data.tokenize.tokenizer import HuggingFaceTokenizer

OPENERS = {"jsonl": open, "jsonl.gz": gzip.open, "jsonl.zst": zstd.open}
BATCH_DOCUMENTS = 1000


def make_documents(chars: int) -> list[str]:
    source = "".join(path.read_text("utf-8", "replace") for path in standard_library_files())
    rng, documents = random.Random(0), []
    while chars > 0:
        start = rng.randrange(len(source) - 8000)
        documents.append(source[start : start + rng.randint(200, 8000)])
        chars -= len(documents[-1])
    return documents


def save(documents: list[str], path: Path, form: str) -> None:
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), path)
    elif form == "txt":
        path.write_text("".join(documents), "utf-8")
    else:
        with OPENERS[form](path, "wt") as file:
            for text in documents:
                file.write(json.dumps({"text": text}) + "\n")


def tokenizer_alone(tokenizer: tokenizers.Tokenizer, documents: list[str]) -> tuple[float, int]:
    """Returns the seconds and the tokens of the library's fastest call, on every core."""
    started, tokens = time.perf_counter(), 0
    for start in range(0, len(documents), BATCH_DOCUMENTS):
        batch = documents[start : start + BATCH_DOCUMENTS]
        tokens += sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
    return time.perf_counter() - started, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=200, help="of the larger input")
    parser.add_argument("--format", choices=[*OPENERS, "parquet", "txt"], default="jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parse_with_short_form(parser, megabytes=30)
    ours = HuggingFaceTokenizer(args.tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(args.tokenizer).backend_tokenizer
    print(f"{hardware()}; tokenizers {tokenizers.__version__}, {args.tokenizer}, {args.format}\n")
    print("| Input | Tokenizer alone, tokens/s | `preprocess`, tokens/s | Ratio | Seconds | Peak memory, MiB |")
    print("|---|---|---|---|---|---|")
    for chars in (args.megabytes * 10**5, args.megabytes * 10**6):
        documents = make_documents(chars)
        with tempfile.TemporaryDirectory() as folder:
            path, prefix = Path(folder, f"input.{args.format}"), Path(folder, "output")
            save(documents, path, args.format)
            command = ["-m", "megatron_pp", "preprocess", path, "--tokenizer", args.tokenizer, "--output", prefix]
            # Half before and half after, so that a drift in the machine's speed favours neither.
            before = tokenizer_alone(theirs, documents[: len(documents) // 2])
            usage = measure([sys.executable, *command])
            after = tokenizer_alone(theirs, documents[len(documents) // 2 :])
            seconds, tokens = before[0] + after[0], before[1] + after[1]
            if args.format != "txt":  # one long text has other tokens where the documents meet
                framing = len(documents) * (len(ours.start_ids) + 1)
                assert IndexedStream(prefix, "the output").num_tokens == tokens + framing
        print(
            f"| {chars // 10**6} MB | {tokens / seconds:,.0f} | {tokens / usage.seconds:,.0f} "
            f"| {seconds / usage.seconds:.2f}x | {usage.seconds:.1f} | {usage.peak_bytes / MIB:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
