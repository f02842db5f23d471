"""A data set's record as a document or a chat, from any of the shapes that fine-tuning tools take."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from apr.errors import FormatError, located, some_of
from apr.metadata.values import parse_json

Json = dict[str, Any]

SEPARATOR = "\n\n"  # between documents

# Fields of a record, in any letter case. The first of each kind counts, but all parts of a request do.
_CHATS = ("messages", "conversations", "conversation", "chosen_messages")
_REQUESTS = ("instruction", "context", "prompt", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "chosen", "solution", "answer")
_DOCUMENTS = ("text", "content")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_SYSTEM, _TOOLS = ("system", "system_prompt"), ("tools", "functions")
MAIN_FIELDS = (*_CHATS, *_REQUESTS, *_ANSWERS, *_DOCUMENTS)
_KNOWN = {*MAIN_FIELDS, *_REASONING, *_SYSTEM, *_TOOLS, "history", "rejected"}

_CONTENTS = ("content", "value", "text", "refusal")  # of a message, or of a part of one
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_MEDIA = re.compile("image|audio|video|file")  # in the type of a part that has no words
_PROSE = re.compile(r"[^!-~]")  # An identifier or an address has no such character.


@dataclass(eq=False)
class Chat:
    """Messages as chat templates take them: each content is a string, and a call's arguments are parsed."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    is_pair: bool = False  # whether it was a prompt and its completion, which need no template
    place: str = ""  # in its file

    def __len__(self) -> int:
        """About how many characters it has, without those that a template adds."""
        values = (value for message in self.messages for value in message.values())
        return sum(len(str(value)) for value in (*values, *self.tools))


def read_record(record: Any) -> str | Chat:
    """Return a record's document or chat, which is empty if its fields are."""
    if isinstance(record, str):
        return document(record)
    if isinstance(record, list):
        record = {"messages": record}
    named = _in_lower_case(record)
    if named.keys().isdisjoint(MAIN_FIELDS):
        found = f"the fields {some_of(list(record), 8):.300}" if named else f"{record!r:.60}"
        raise FormatError(
            'expected a record with "text", "messages", "conversations", "instruction" and "output", '
            f'or "prompt" and "completion". Found {found}'
        )
    fields = {name: value for name, value in named.items() if value not in (None, "", [])}
    answer = _first(fields, _ANSWERS)
    if turns := _listed(_first(fields, _CHATS)):
        chat = _chat(turns, fields)
        is_open = answer is not None and chat.messages[-1]["role"] != "assistant"
        return _chat(_continued(turns, _turns(answer, "assistant")), fields) if is_open else chat

    text = _string(_first(fields, _DOCUMENTS) or "", "its text")
    requests = [fields[name] for name in _REQUESTS if name in fields]
    if all(str(each).strip() in text for each in (*requests, answer or "")):
        return document(text)  # It is the other fields, as they were put together for training.
    if text:
        requests, answer = (requests, text) if answer is None else ([*requests, text], answer)
    nested = (name for name, value in fields.items() if name not in _KNOWN and isinstance(value, list | dict))
    if answer is None and (others := [*unknown_prose(record), *nested]):
        raise FormatError(
            f'it has a request but no "output", "completion" or "response". If {some_of(others):.200} '
            "holds the answer, rename that field"
        )
    return _pair(requests, answer, fields)


def is_message(value: Any) -> bool:
    """Tell whether a value is a message with a usual role, and not a record that has a field of that name."""
    return _role(value) in _ROLES


def unknown_prose(record: Any, chat: Chat | None = None) -> dict[str, int]:
    """Return the length of each field of a record that has words, and that `read_record` ignores.

    One that holds all of the record's `chat`, as some template rendered it, does not count.
    """
    return {
        name: len(value)
        for name, value in (record.items() if isinstance(record, dict) else ())
        if name.lower() not in _KNOWN and isinstance(value, str) and _PROSE.search(value)
        if not (chat and all(message["content"].strip() in value for message in chat.messages))
    }


def document(text: str) -> str:
    return clean(text) + SEPARATOR if text.strip() else ""


def clean(text: str) -> str:
    """Return a string without a byte-order mark, CRLF, or half a surrogate pair, which JSON can hold."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").encode(errors="replace").decode()


def _pair(requests: list[Any], answer: Any, fields: Json) -> Chat:
    """Join a request and its answer, each of which may be a string or messages."""
    match fields.get("history", []):
        case [*history] if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            turns = [turn for pair in history for turn in (*_turns(pair[0]), *_turns(pair[1], "assistant"))]
        case other:
            raise FormatError(f'its "history" must list pairs of a request and an answer, not {other!r:.60}')
    if all(isinstance(request, str) for request in requests):
        requests = [SEPARATOR.join(requests)]
    turns += [turn for request in requests for turn in _turns(request)]
    answers = _turns([] if answer is None else answer, "assistant")
    if answers and (reasoning := _first(fields, _REASONING)):
        answers[-1] = {"reasoning_content": reasoning} | answers[-1]
    chat = _chat(_continued(turns, answers), fields)
    chat.is_pair = not chat.tools and all(isinstance(request, str) for request in requests)
    return chat


def _turns(value: Any, role: str = "user") -> list[Json]:
    items = value if isinstance(value, list) else [value]
    if all(map(_role, items)):
        return list(items)
    return [{"role": role, "content": value}]


def _continued(turns: list[Any], answers: list[Json]) -> list[Any]:
    """Some data sets repeat the request at the start of the answer's messages."""
    return answers if len(answers) > 1 and answers[0] in turns else turns + answers


def _chat(turns: list[Any], fields: Json) -> Chat:
    messages: list[Json] = []
    for number, turn in enumerate(turns, 1):
        with located(f"message {number}"):
            message = _message(turn)
        if message.keys() == {"role", "content", "tool_calls"} and _is_answer_without_calls(messages):
            before = messages.pop()  # ShareGPT gives the calls a turn of their own.
            message = before | message | {"content": before["content"] + message["content"]}
        messages.append(message)
    if (system := _first(fields, _SYSTEM)) and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message({"role": "system", "content": system}))
    _number_calls(messages)
    tools = [{"type": "function", "function": _function(tool)} for tool in _listed(_first(fields, _TOOLS))]
    return Chat(messages, tools)


def _is_answer_without_calls(messages: list[Json]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def _role(turn: Any) -> str | None:
    role = _first(_in_lower_case(turn), ("role", "from"))
    return role.strip().lower() if isinstance(role, str) else None


def _message(item: Any) -> Json:
    role, turn = _role(item), _in_lower_case(item)
    if role is None or turn.keys().isdisjoint((*_CONTENTS, "tool_calls", "function_call")):
        raise FormatError(f'expected a "role" and a "content", or a "from" and a "value". Found {item!r:.80}')
    role, content = _ROLES.get(role, role), _first(turn, _CONTENTS)
    calls = _listed(_first(turn, ("tool_calls", "function_call")))
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", None, _listed(content)
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [_first(turn, _REASONING)], "calls": calls}
    for kind, value in _parts(content, is_result=role == "tool"):
        parts[kind].append(value)
    message: Json = {"role": role, "content": clean("\n".join(parts["text"]))}
    thoughts = [_string(each, "its reasoning") for each in parts["reasoning"] if each]
    optional = {
        "reasoning_content": clean("\n".join(thoughts)),
        "tool_calls": [_call(call) for call in calls],
        "tool_call_id": role == "tool" and turn.get("tool_call_id"),
        "name": role == "tool" and turn.get("name"),
    }
    return message | {name: value for name, value in optional.items() if value}


def _parts(content: Any, *, is_result: bool) -> Iterator[tuple[str, Any]]:
    """Yield a content's parts with their kinds: text, reasoning or calls. A tool's result is any JSON."""
    parts = [] if content is None else content if isinstance(content, list) else [content]
    for part in parts:
        kind = str(part.get("type") or "text") if isinstance(part, dict) else "text"
        words = _first(part, (kind, *_CONTENTS)) if isinstance(part, dict) else part
        if kind in ("tool_call", "tool_use"):
            yield from (("calls", call) for call in _listed(words or part))
        elif isinstance(words, str) and not _MEDIA.search(kind):
            yield "reasoning" if kind in _REASONING else "text", words
        elif kind == "tool_result":
            yield from _parts(words, is_result=True)
        elif is_result or isinstance(part, int | float):
            yield "text", json.dumps(part, ensure_ascii=False, default=str)
        elif not _MEDIA.search(kind):
            raise FormatError(f'a part of its content has no "text": {part!r:.80}')


def _call(call: Any) -> Json:
    call = parse_json(call, "a call") if isinstance(call, str) else call
    function = _function(call)
    arguments = _first(function, ("arguments", "parameters", "input")) or {}
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments, "its arguments")
        except FormatError:  # Models do write such calls, and logs keep them.
            arguments = {"input": arguments}
    arguments = arguments if isinstance(arguments, dict) else {"input": arguments}
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _function(item: Any) -> Json:
    """Return the function of a tool or of a call, which may or may not be wrapped as OpenAI wraps it."""
    item = parse_json(item, "a tool") if isinstance(item, str) else item
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise FormatError(f'expected a tool or a call with a "name". Found {item!r:.80}')
    found: Json = _without_nulls(function)
    return found


def _number_calls(messages: list[Json]) -> None:
    """Give calls and their results ids of nine letters and digits, which some templates demand."""
    waiting: list[tuple[Any, Json]] = []
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            waiting.append((call["id"], call))
            call["id"] = f"call{(count := count + 1):05}"
        if message["role"] == "tool" and waiting:
            ids = [given for given, _ in waiting]
            _, call = waiting.pop(ids.index(own) if (own := message.get("tool_call_id")) in ids else 0)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the fields of all those in its column."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _in_lower_case(value: Any) -> Json:
    """Return an object's fields under names in lower case. Any other value has none."""
    return {name.lower(): item for name, item in value.items()} if isinstance(value, dict) else {}


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _listed(value: Any) -> list[Any]:
    """Return a list of messages, tools or calls. Data sets often store one as a string of JSON."""
    if isinstance(value, str):
        value = parse_json(value, f"{value!r:.40}") if value.strip() else None
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def _string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise FormatError(f"{what} must be a string, not {value!r:.60}")
    return value
