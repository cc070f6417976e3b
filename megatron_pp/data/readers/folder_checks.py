"""Tells when a folder or a glob would train on something other than what its user most likely means."""

import os
import re
from collections.abc import Sequence

from megatron_pp.data.formats.url_path import DataPath
from megatron_pp.errors import DataError

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
"""The words by which the Hugging Face hub sorts a dataset's files into splits."""
_NEVER_DATA = re.compile(
    r".*\.(png|jpe?g|gif|svg|webp|ico|bib|cff|ya?ml|toml|lock|metadata|md5|sha1|sha256|crc|done)"
    r"|(md5|sha\d*|check)sums?(\.txt)?",
    re.I,
)
_TOOLING = re.compile(r".*\.(py|pyc|sh|ipynb|pkl|log|pdf)|makefile", re.I)
"""Beside records or tokens these made or describe the data. Beside plain text they may be the data."""


def mixed_splits(name: str, files: Sequence[DataPath], is_folder_of_records: bool) -> DataError | None:
    """Returns the refusal if the names of `files` put them into different splits.

    Plain texts and the matches of a glob may have such a word by chance, so there every file must have one.
    """
    root = os.path.commonpath([str(file) for file in files])
    named = [_splits_in(os.path.normpath(str(file)).removeprefix(root)) for file in files]
    in_all = set.intersection(*named)
    splits = [it - in_all for it in named]
    held_out = next((file for file, it in zip(files, splits, strict=True) if it - {"train"}), None)
    if held_out is None or not (is_folder_of_records or all(splits)):
        return None
    other = min(zip(files, splits, strict=True), key=lambda pair: (pair[1] != {"train"}, pair[0] == held_out))[0]
    return DataError(
        f"{name} holds several splits of a dataset, such as {other} and {held_out}",
        advice="name only one split, by its file, "
        "its folder or a glob such as 'train*', and give the one to score to data_cfg.validation. "
        "To read several splits, list each",
    )


def _splits_in(name: str) -> set[str]:
    return {_SPLIT_OF_WORD[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_OF_WORD}


def mixed_types(name: str, read: DataPath, passed_over: Sequence[DataPath], has_plain_text: bool) -> DataError | None:
    """Returns the refusal if a file that the folder would not be read for may be data."""
    for file in passed_over:
        if not _NEVER_DATA.fullmatch(file.name) and (has_plain_text or not _TOOLING.fullmatch(file.name)):
            return DataError(
                f"{name} holds files of different types, such as {read} and {file}, and either may be the data",
                advice=f"choose with a glob such as '{file.parent}/*{file.suffix}' or '{read.parent}/*{read.suffix}', "
                "or move the others out",
            )
    return None
