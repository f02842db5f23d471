"""Data sets: their containers, and the shapes of their records."""

import gzip
import json
import sys

import pytest

import apr
from apr.texts.records import read_record
from apr.texts.sequences import read_sequences
from tests.texts.characters import Characters, decoded, read

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
RECORDS = [
    {"instruction": f'Say "{n}" \\ \u00e9\U0001f600', "input": "", "output": "]" * (n % 70)}
    for n in range(900)
]


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def chats(folder, content, name="t.jsonl", **options):
    return decoded(read(folder, content, name, **{"limit": 2048, "chat_template": "yes"} | options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", json.dumps(RECORDS)),
        ("t.JSON", "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n")),
        ("t.json", lines(RECORDS, indent=1)),
        ("t.jsonl", json.dumps(RECORDS[:9]) + "\ufeff" + lines(RECORDS[9:])),
        ("t.jsonl.gz", gzip.compress(lines(RECORDS).encode())),
        ("train", json.dumps(RECORDS, indent=4)),
    ],
    ids=["one line", "from Windows", "indented objects", "two files joined", "gzip", "no suffix"],
)
def test_every_way_to_write_json_gives_the_same_tokens(tmp_path, name, content):
    assert chats(tmp_path, content, name) == chats(tmp_path, lines(RECORDS))


@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_bare_list_of_messages_is_a_chat_whichever_field_comes_first(tmp_path, sort_keys):
    question = "Q" * 20_000  # The role after it is not in the first part that is read.
    content = lines([[USER | {"content": question}, ASSISTANT]] * 2, sort_keys=sort_keys)
    assert chats(tmp_path, content, limit=50_000, length=2) == f"\1user:{question}\1assistant:A" * 2


def test_an_array_of_records_is_no_chat_for_having_a_sender(tmp_path):
    content = json.dumps([{"from": "Ann", "text": "ab"}, {"from": "Bo", "text": "cde"}])
    assert chats(tmp_path, content, length=2) == "ab\n\ncde\n"


def test_a_value_may_be_cut_anywhere_by_reading(tmp_path, monkeypatch):
    record = {"n": [-1.5e-7, True, None, float("-inf")], "text": '\U0001f600 "a" \\'}
    monkeypatch.setattr("apr.texts.reading._READ_SIZE", 2)
    content = "".join(json.dumps({"id": "x" * shift} | record) for shift in range(128))
    assert chats(tmp_path, content, limit=1200, length=9) == (record["text"] + "\n\n") * 127


@pytest.mark.models
def test_every_container_gives_the_same_tokens(tmp_path):
    import pyarrow
    from pyarrow import ipc, parquet

    def called(number):
        call = {"function": {"name": "f", "arguments": {"ab"[number % 2]: number}}}
        return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}], "id": number}

    for records in (RECORDS, list(map(called, range(400)))):
        table = pyarrow.Table.from_pylist(records)
        parquet.write_table(table, tmp_path / "shard", row_group_size=100)
        with ipc.new_stream(tmp_path / "t.arrow", table.schema) as stream:
            stream.write_table(table)
        for name in ("shard", "t.arrow"):
            assert chats(tmp_path, (tmp_path / name).read_bytes(), name) == chats(tmp_path, lines(records))
    with pytest.raises(apr.FormatError, match=r"t\.parquet: it cannot be read as Parquet"):
        chats(tmp_path, (tmp_path / "shard").read_bytes()[:-9], "t.parquet")


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(
        apr.UnsupportedError, match="reading Parquet needs pyarrow, which comes with apr's 'data'"
    ):
        chats(tmp_path, "PAR1", "t.parquet")


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"instruction": "Q", "input": None, "output": "A", "system": "S"}, [SYSTEM, USER, ASSISTANT]),
        (
            {"instruction": "Q", "input": "I", "output": 0},
            [USER | {"content": "Q\n\nI"}, ASSISTANT | {"content": "0"}],
        ),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, [USER, ASSISTANT] * 2),
        ({"Question": "Q", "Response": "A"}, [USER, ASSISTANT]),
        ({"Prompt": [{"Role": "User", "Content": "Q"}], "Completion": "A"}, [USER, ASSISTANT]),
        ({"text": "Q", "answer": "A"}, [USER, ASSISTANT]),
        ({"prompt": "Q", "text": "A"}, [USER, ASSISTANT]),
        ({"prompt": "Q", "id": "a-1"}, [USER]),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, [SYSTEM, USER, ASSISTANT]),
        ({"prompt": "Q", "chosen": [USER, ASSISTANT], "rejected": [USER]}, [USER, ASSISTANT]),
        ({"messages": [USER], "response": "A"}, [USER, ASSISTANT]),
        ({"messages": [USER, ASSISTANT], "response": "A", "text": "Q A"}, [USER, ASSISTANT]),
        ({"messages": json.dumps([USER, ASSISTANT])}, [USER, ASSISTANT]),
        ([SYSTEM | {"role": "developer"}, USER], [SYSTEM, USER]),
        (
            {"conversations": [{"from": "Human ", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}},
            [USER, ASSISTANT],
        ),
        (
            {"messages": [USER | {"content": [{"type": "image_url"}, {"type": "input_text", "text": "Q"}]}]},
            [USER],
        ),
        (
            [ASSISTANT | {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]}],
            [ASSISTANT | {"reasoning_content": "R"}],
        ),
    ],
)
def test_each_shape_gives_its_messages(record, messages):
    assert read_record(record).messages == messages


def test_a_text_that_holds_the_other_fields_is_taken_as_it_is():
    assert read_record({"instruction": "Q", "output": "A", "text": "### Q\r\n### A"}) == "### Q\n### A\n\n"


def test_a_field_that_only_repeats_the_chat_is_ignored(tmp_path):
    record = {"messages": [USER, ASSISTANT], "formatted": "<|user|>\nQ<|end|>\n<|assistant|>\nA<|end|>"}
    assert chats(tmp_path, lines([record]), length=19) == "\1user:Q\1assistant:A"


TOOL = {"name": "f", "description": "D"}
CALL = {"name": "f", "arguments": '{"x": 1}'}


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                {"role": "assistant", "content": None, "tool_calls": [{"id": "call_7", "function": CALL}]},
                {"role": "tool", "tool_call_id": "call_7", "content": {"y": 2}},
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        {
            "messages": [
                {"role": "assistant", "function_call": CALL},
                {"role": "function", "content": '{"y": 2}'},
            ],
            "functions": [TOOL],
        },
        {
            "conversations": [
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": '{"y": 2}'},
            ],
            "tools": json.dumps([TOOL]),
        },
    ],
    ids=["OpenAI", "OpenAI's functions", "ShareGPT"],
)
def test_tools_take_the_form_that_transformers_documents(record):
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    chat = read_record(record)
    assert chat.tools == [{"type": "function", "function": TOOL}]
    assert chat.messages == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"y": 2}', "tool_call_id": "call00001", "name": "f"},
    ]


def test_pairs_need_no_template_and_get_none_twice(tmp_path):
    pairs = lines([{"prompt": "The sky is", "completion": " blue."}, {"instruction": "Q", "output": "A"}] * 2)
    assert chats(tmp_path, pairs, chat_template=None, length=23) == "The sky is blue.\n\nQ\nA\n\n"
    assert chats(tmp_path, lines([{"prompt": "<s>Q ", "completion": "A"}]), length=4) == "\1Q A"
    with pytest.raises(apr.UnsupportedError, match=r"line 1: .*no chat template"):
        chats(tmp_path, lines([[USER]]), chat_template=None)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"body": "a", "id": 1}', "line 501: expected a record with .* Found the fields 'body', 'id'"),
        ('{"text": {"0": "a"}}', "line 501: its text must be a string"),
        ('{"question": "Q", "reply": "an answer"}', "line 501: .* If 'reply' holds the answer"),
        ('{"question": "Q", "answers": ["A"]}', "line 501: .* If 'answers' holds the answer"),
        (
            '{"messages": [{"role": "user", "message": "a"}]}',
            'line 501: message 1: expected a "role" and a "content"',
        ),
        (
            '{"messages": [{"role": "user", "content": [{"type": "text", "body": "a"}]}]}',
            "a part of its content",
        ),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "line 501: .* leaves out .* 'narrator'"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}', 'a call with a "name"'),
        (
            json.dumps({"text": "Title", "body": "word " * 40_000}),
            "most of its words are in the field 'body'",
        ),
        ('{"text": "a}', "line 501: it is not valid JSON"),
        ('{"text": "a"', "lines 501 to 502: it is not valid JSON"),
        ("[", "cut short"),
        ('{"text": ' + "[" * 100_000, "line 501: its JSON cannot be read"),
    ],
    ids=lambda value: value[:30],
)
def test_words_that_would_not_reach_the_model_are_an_error_anywhere(tmp_path, bad, message):
    (tmp_path / "t.jsonl").write_text(f"{lines(RECORDS[:500])}{bad}\n{lines(RECORDS)}")
    with pytest.raises(apr.FormatError, match=message):
        read_sequences(tmp_path / "t.jsonl", Characters(chat_template="yes"), 512)
