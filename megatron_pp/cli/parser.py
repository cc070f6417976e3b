"""Defines an argument parser that refuses a URL where none belongs, and whose errors show no credentials."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import argument_without_credentials, is_url, require_no_url

_MAY_START_WITH_A_URL = {
    *("overrides", "arguments", "data"),  # these are checked where they are read
    *("prompt", "text_key", "prompt_key", "response_key", "container"),  # these are not paths
}


class Parser(argparse.ArgumentParser):
    """A parser whose arguments refuse URLs unless they are listed above, so that a new argument is safe by default."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.commands: dict[str, Parser] = {}
        """The parser of each subcommand, by its name."""

    @property
    def options(self) -> list[str]:
        """The flags that this parser declares."""
        return [flag for action in self._actions for flag in action.option_strings]

    @property
    def takes_overrides(self) -> bool:
        return any(action.dest == "overrides" for action in self._actions)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._typed = list(sys.argv[1:] if args is None else args)
        for action in self._actions:
            if action.dest not in _MAY_START_WITH_A_URL and action.nargs not in (0, argparse.PARSER):
                action.type = _refusing_urls(action.type if callable(action.type) else str)
        return super().parse_known_args(self._typed, namespace)

    def error(self, message: str) -> NoReturn:
        """Exits with `message`, after removing the credentials from each URL that it quotes.

        argparse quotes an argument as it is or by its `repr`, and may have dropped a flag from its start. So both
        spellings are looked for, from the `://` on.
        """
        with_urls = [argument for argument in self._typed if "://" in argument]
        for argument in sorted(with_urls, key=len, reverse=True):
            shown = argument_without_credentials(argument).partition("://")[2]
            for spelling in (repr(argument)[1:-1], argument):
                message = message.replace(spelling[spelling.index("://") :], f"://{shown}")
        super().error(message)


def _refusing_urls(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps an argument's `type` so that it refuses a URL first. A Path or a list no longer shows that it was one."""

    @functools.wraps(convert, updated=())  # argparse's message about a bad value has the name of its type
    def checked(text: str) -> Any:
        if is_url(text.strip()):
            try:
                require_no_url(text, "it")
            except ConfigError as error:
                raise argparse.ArgumentTypeError(str(error)) from None
        return convert(text)

    return checked
