"""Renders OpenAI's messages with a chat template."""

import contextlib
import inspect
import json
import re
from typing import Any

import jinja2

from baton.config.errors import StartupError

Message = dict[str, Any]

PROBE = "a word to find again"
SURROGATE = re.compile("[\ud800-\udfff]")


class PromptError(Exception):
    """Its message goes to the client."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        # Names that would steer transformers, where they should only reach the template.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "messages", "conversations"} - {"tools", "documents"}
        as_parts = [{"type": "text", "text": PROBE}]
        self._wants_parts = not self._renders(PROBE) and self._renders(as_parts)

    def _renders(self, content: Any) -> bool:
        try:
            return PROBE in self._apply([{"role": "user", "content": content}], {}, False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template, line {error.lineno}: {error.message}") from None
        except Exception:  # A template is a program, and may raise anything.
            return False

    def render(self, messages: list[Message], variables: dict[str, Any], leave_open: bool) -> str:
        if clashes := self._reserved & variables.keys():
            raise PromptError(f"chat_template_kwargs: {min(clashes)} is not a template variable")
        try:
            # As in SGLang, only the assistant's own message is continued.
            leave_open = leave_open and messages[-1]["role"] == "assistant"
            text = self._apply(list(map(self._shape, messages)), variables, leave_open)
        except Exception as error:
            raise PromptError(f"messages: the chat template refuses them: {error}") from None
        # JSON inside a string, such as a tool call's arguments, can spell one.
        if SURROGATE.search(text):
            raise PromptError("messages: they or their variables hold half of a surrogate pair")
        return text

    def _apply(self, messages: list[Message], variables: dict[str, Any], leave_open: bool) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=not leave_open,
            continue_final_message=leave_open,
            **variables,
        )
        return text

    def _shape(self, message: Message) -> Message:
        shaped = {key: value for key, value in message.items() if value is not None}
        content = shaped.get("content", "")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        shaped["content"] = parts if self._wants_parts else "\n".join(p["text"] for p in parts)
        if shaped["role"] == "developer" and "developer" not in self._source:
            shaped["role"] = "system"
        for call in shaped.get("tool_calls", ()):
            # OpenAI sends arguments as JSON text, and templates serialise them themselves.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        return shaped
