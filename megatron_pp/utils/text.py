"""Puts counts and lists into words, for messages."""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Returns a count with its noun, as in `1 step` or `1,000 steps`. `plural` is for an irregular noun."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def first_few(names: list[str], shown: int = 3) -> str:
    """Returns the start of a list, as in `a, b, c and 2 more`."""
    text = ", ".join(names[:shown])
    return f"{text} and {len(names) - shown:,} more" if len(names) > shown else text
