"""Puts a task's turns in the chat template, and keeps a model's reasoning apart from its answer.

A thinking model's template often ends its prompt inside an open `<think>`, or leaves the model to open one. An answer
that is scored there is scored as if it were reasoning. So thinking is turned off with the template's own variable.
Templates that have none, such as DeepSeek-R1's and gpt-oss's, get an empty reasoning part instead.
"""

from typing import Any

from megatron_pp.errors import ConfigError

_SWITCHES = ("enable_thinking", "thinking")
"""These template variables turn thinking on or off: the first in Qwen and GLM, the second in DeepSeek and Kimi."""
_FINAL_CHANNEL = "<|channel|>final<|message|>"
"""In gpt-oss's format, reasoning has a channel of its own, and this begins the answer."""
_CLOSINGS = {"<think>\n": "\n</think>\n\n", "<think>": "</think>"}
"""This maps each way in which a prompt opens the reasoning to the text that closes it at once."""


class ChatPrompts:
    """Renders a task's prompts with the chat template, with thinking on or off."""

    def __init__(self, tokenizer: Any, enable_thinking: bool) -> None:
        """Takes a transformers tokenizer with a chat template. Raises ConfigError if that cannot think as asked."""
        self._tokenizer = tokenizer
        self._enable_thinking = enable_thinking
        template = tokenizer.get_chat_template()
        self._has_channels = _FINAL_CHANNEL in template
        if enable_thinking and not (self._has_channels or "think>" in template):
            raise ConfigError(
                "--enable-thinking needs a chat template with <think> or with gpt-oss's channels, which tell reasoning "
                "from the answer",
                advice="name such a tokenizer with --tokenizer, or drop the flag",
            )

    @property
    def end_of_thinking(self) -> str | None:
        """The text that comes between the reasoning and the answer, or None if the model is not to think."""
        if not self._enable_thinking:
            return None
        return _FINAL_CHANNEL if self._has_channels else "</think>"

    def render(self, turns: list[dict[str, str]], add_generation_prompt: bool) -> str:
        """Returns the prompt's text. Without a generation prompt, the last turn begins the answer that the model
        continues."""
        text = self._tokenizer.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **dict.fromkeys(_SWITCHES, self._enable_thinking),
        )
        if self._enable_thinking or not add_generation_prompt:
            return text
        if self._has_channels and text.endswith("<|start|>assistant"):
            return text + _FINAL_CHANNEL
        return text + next((closing for opening, closing in _CLOSINGS.items() if text.endswith(opening)), "")
