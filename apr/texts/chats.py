"""A chat as text, through a model's template, with all of its words.

Templates silently skip what they do not know. So a chat is first rendered with a marker in place of each of
its texts, and is put more and more plainly until every marker comes out.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from apr.errors import FormatError, UnsupportedError
from apr.texts.prompts import FIXED_DATE
from apr.texts.records import SEPARATOR, Chat, Json, clean, document

_MARKER = "zq{}qz"
_END_OF_THOUGHT = "</think>"
_EDGE = 200  # A prompt that is already rendered has a special token among this many first characters.


def render(chat: Chat, tokenizer: Any) -> str:
    """Return the chat as the model reads it. Raise if the template refuses it, or leaves out some of it."""
    if chat.is_pair and (not tokenizer.chat_template or _is_rendered(chat.messages[0]["content"], tokenizer)):
        return _as_document(chat)
    if not tokenizer.chat_template:
        raise UnsupportedError('it is a chat, but the model has no chat template; use a "text" field')
    failures = []
    for in_parts, form in itertools.product((False, True), _FORMS):
        try:
            return _Template(tokenizer, form, in_parts=in_parts).whole_text(chat)
        except FormatError as failure:
            failures.append(failure)
    raise failures[len(_FORMS) - 1]  # That of the plainest form names what no form could mend.


class _Template:
    """The model's template, which gets every chat in one `form`, with its contents as strings or in parts."""

    def __init__(self, tokenizer: Any, form: Callable[[Chat], Chat], *, in_parts: bool) -> None:
        self._tokenizer, self._form, self._in_parts = tokenizer, form, in_parts

    def whole_text(self, chat: Chat) -> str:
        marked, markers = _marked(chat)
        shown = self._apply(marked)
        if lost := [what for marker, what in markers.items() if marker not in shown]:
            raise FormatError(f"the model's chat template leaves out {lost[0]}")
        text, (*earlier, last) = self._apply(chat), chat.messages
        answer = _with_reasoning(last)
        thought, ends, _ = answer.removeprefix("<think>").partition(_END_OF_THOUGHT)
        if last["role"] == "assistant" and ends and thought.strip() not in text:
            # The model writes this reasoning itself, although its template drops it from a finished turn.
            marker = _MARKER.format("")
            plain = {name: value for name, value in last.items() if name != "reasoning_content"}
            text = self._apply(replace(chat, messages=[*earlier, plain | {"content": marker}]))
            return text.replace(marker, answer)
        return text

    def _apply(self, chat: Chat) -> str:
        chat = self._form(chat)
        messages, tools = [dict(message) for message in chat.messages], chat.tools or None
        for message in messages:
            if "reasoning_content" in message:  # Templates know it by either name.
                message["thinking"] = message["reasoning_content"]
            if self._in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            template = FIXED_DATE + self._tokenizer.get_chat_template(tools=tools)
            options = {"tools": tools, "chat_template": template, "tokenize": False}
            return clean(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template can raise anything.
            raise FormatError(f"the model's chat template refuses it: {error!s:.200}") from error


def _marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """Return the chat with a marker in place of each text, and what each marker stands for."""
    markers: dict[str, str] = {}

    def marker(what: str) -> str:
        markers[new := _MARKER.format(len(markers))] = what
        return new

    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if message["content"].strip():
            message["content"] = marker(f"the content of a message whose role is {message['role']!r:.40}")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_changed(call, arguments={"x": marker("a tool call")}) for call in calls]
    tools = [_changed(tool, description=marker("its tools")) for tool in chat.tools]
    return Chat(messages, tools), markers


def _changed(item: Json, **changes: Any) -> Json:
    return item | {"function": item["function"] | changes}


def _with_arguments_as_strings(chat: Chat) -> Chat:
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _changed(each, arguments=_json(each["function"]["arguments"])) for each in calls
            ]
    return replace(chat, messages=messages)


def _with_tools_spelled_out(chat: Chat) -> Chat:
    """Write the tools into the system message and the calls into the answers. The user gives results."""

    def messages() -> Iterator[Json]:
        for tool in chat.tools:
            yield {"role": "system", "content": _json(tool["function"])}
        for message in chat.messages:
            calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
            yield {
                "role": "user" if message["role"] == "tool" else message["role"],
                "content": "\n".join(filter(None, [_with_reasoning(message), *calls])),
            }

    return Chat(_merged(messages()))


def _with_alternating_turns(chat: Chat) -> Chat:
    """Start with a turn of the user's, and give the system's words to the user too."""
    messages = [{"role": "user", "content": ""}, *_with_tools_spelled_out(chat).messages]
    return Chat(_merged(each | {"role": "user"} if each["role"] == "system" else each for each in messages))


_FORMS = (lambda chat: chat, _with_arguments_as_strings, _with_tools_spelled_out, _with_alternating_turns)


def _merged(messages: Iterator[Json]) -> list[Json]:
    """Join neighbouring messages of one role."""
    return [
        {"role": role, "content": SEPARATOR.join(filter(None, (each["content"] for each in same)))}
        for role, same in itertools.groupby(messages, lambda message: message["role"])
    ]


def _with_reasoning(message: Json) -> str:
    thought, content = message.get("reasoning_content"), str(message["content"])
    return f"<think>\n{thought}\n{_END_OF_THOUGHT}\n\n{content}" if thought else content


def _as_document(chat: Chat) -> str:
    text = ""
    for words in map(_with_reasoning, chat.messages):
        is_apart = not text or text[-1].isspace() or words[:1].isspace()
        text += words if is_apart else f"\n{words}"
    return document(text)


def _is_rendered(prompt: str, tokenizer: Any) -> bool:
    start = prompt[:_EDGE]
    return bool(tokenizer.encode(start) != tokenizer.encode(start, split_special_tokens=True))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
