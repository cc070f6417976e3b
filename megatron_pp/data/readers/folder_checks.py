"""Detects a folder or a glob that mixes dataset splits or file types, which its user is unlikely to intend."""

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
"""Files that are taken as tooling beside records or tokens. Beside plain text, they may be the data."""


def mixed_splits(name: str, files: Sequence[DataPath], is_folder_of_records: bool) -> DataError | None:
    """Returns the error to raise if the names of `files` put them into different splits, or else None.

    Plain texts and the matches of a glob may have a split's word by chance, so there every file must have one.
    """
    root = os.path.commonpath([str(file) for file in files])
    named = [_splits_in(os.path.normpath(str(file)).removeprefix(root)) for file in files]
    in_all = set.intersection(*named)
    splits = [of_file - in_all for of_file in named]
    splits_of = dict(zip(files, splits, strict=True))
    held_out = next((file for file in files if splits_of[file] - {"train"}), None)
    if held_out is None or not (is_folder_of_records or all(splits)):
        return None
    # The message's other example is a training file, if there is one.
    other = min(files, key=lambda file: (splits_of[file] != {"train"}, file == held_out))
    return DataError(
        f"{name} holds several splits of a dataset, such as {other} and {held_out}",
        advice="name only one split, by its file, "
        "its folder or a glob such as 'train*', and give the one to score to data_cfg.validation. "
        "To read several splits, list each",
    )


def _splits_in(name: str) -> set[str]:
    return {_SPLIT_OF_WORD[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_OF_WORD}


def mixed_types(name: str, read: DataPath, passed_over: Sequence[DataPath], has_plain_text: bool) -> DataError | None:
    """Returns the error to raise if one of the files that were `passed_over` may be data too, or else None."""
    for file in passed_over:
        if not _NEVER_DATA.fullmatch(file.name) and (has_plain_text or not _TOOLING.fullmatch(file.name)):
            return DataError(
                f"{name} holds files of different types, such as {read} and {file}, and either may be the data",
                advice=f"choose with a glob such as '{file.parent}/*{file.suffix}' or '{read.parent}/*{read.suffix}', "
                "or move the others out",
            )
    return None
