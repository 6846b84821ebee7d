"""A trace gives the same load however it was saved, or a message with the line and the cause."""

import gzip
import json

import pytest

from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.bench.loads.prompts import PromptHistory, PromptStyle
from kvrelay.bench.loads.traces import read_trace
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.common.errors import ConfigError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADER + "2024-03-19 23:59:58.2500000,1200,40\n2024-03-20 00:00:01.7500000,85,7\n"
JSONL = (
    '{"timestamp": 0, "input_length": 1200, "output_length": 40, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 3500, "input_length": 85, "output_length": 7, "hash_ids": [0]}\n'
)
EXPECTED = [(0, 1200, 40), (3.5, 85, 7)]


def at(first, second):
    return f'{HEADER}"{first}",1200,40\n"{second}",85,7\n'


@pytest.fixture
def read(tmp_path):
    def from_content(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(r.at_s, r.input_tokens, r.output_tokens) for r in read_trace(path, **options)]

    return from_content


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["azure", "mooncake"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: ("Relevé de mars\n\n" + text).encode("cp1252"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n,,\n# a note\n"),
        lambda text: f"```\n{text}```\n",
        str.upper,
        str.lower,
        str.rstrip,
    ],
)
def test_ways_of_saving(read, text, save):
    assert read(save(text)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , ").replace("ContextTokens", "Context Tokens"),
        CSV.replace("1200", '"1,200"').replace(",85,", ",85.0,"),
        CSV.replace("\n", ",\n") + HEADER.replace("\n", ",\n"),
        "id,GeneratedTokens,TIMESTAMP,ContextTokens\n"
        "2,7,2024-03-20 00:00:03.5,85\n1,40,2024-03-20 00:00:00,1200",
        "timestamp,input_length,output_length\n0,1200,40\n3500,85,7",
        json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
        at("2024-03-19T23:59:58.25Z", "2024-03-20T02:00:01.75+02:00"),
        at("3/19/2024 11:59:58.25 PM", "3/20/2024 12:00:01.75 AM"),
        at("19.03.24 23:59:58,25", "20.03.24 00:00:01,75"),
        at("01/02/2024 10:00:00", "01/02/2024 10:00:03.5"),
        at("2024/3/19 23:59:58.25", "2024/3/20 0:00:01.75"),
        at("Mar 19, 2024 23:59:58.25 UTC", "20 March 2024 00:00:01.75 UTC"),
        at(1710892798.25, 1710892801.75),
        at(1710892798250, 1710892801750),
    ],
)
def test_ways_of_spelling(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("85", "lots"), "line 3: 'lots' in the prompt's length is not a whole number"),
        ("Title\n\n" + CSV.replace(",7", ",-7"), "line 5: '-7'"),
        (CSV.replace("85", "8.5"), "line 3: '8.5'"),
        (CSV.replace(",7", ""), "line 3: there is no value for 'GeneratedTokens'"),
        (CSV.replace("1200", "1,200"), "line 2: there are 4 values for 3 columns"),
        (CSV.replace("1200", "1.000").replace("85", "2.000"), "line 2: .* units or thousands"),
        (CSV.replace("ContextTokens", "Size"), "name the columns TIMESTAMP,ContextTokens"),
        (CSV.replace("03-20", "13-03"), "line 3: .* is not a date"),
        (at("59:58.3", "00:01.8"), "line 2: .* spreadsheet"),
        (at("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "line 3: .* --date-order"),
        (at("2024-03-19 23:59:58Z", "2024-03-20 00:00:01"), "line 3: .* time zone"),
        (at(45370.5, 45370.75), "line 2: .* --time-unit"),
        (JSONL[:-9], "line 2: this is not valid JSON"),
        (JSONL.replace('"output_length": 7, ', ""), "line 2: .* 'output_length'"),
        (JSONL.replace("85", "1.250"), "line 2: .* not a whole number"),
        (JSONL.replace("[0]", '["x"]'), "line 2: .* hash_ids"),
        (JSONL[1:], "line 1: expected an object"),
        ("", "is empty"),
        (HEADER, "holds no request"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_faults_name_the_line_and_the_cause(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_flags_settle_what_the_file_leaves_open(read):
    assert read(at("01/02/2024 23:59:58", "02/02/2024 00:00:01.5"), order="day-first") == EXPECTED
    assert read(at(45370.5, 45370.75), unit="days")[1][0] == 6 * 3600
    assert read(CSV + "not read", limit=2) == EXPECTED


def test_scaling_keeps_what_prompts_share(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(JSONL.replace("85", "1000").replace("[0]", "[0, 9]"))
    options = LoadOptions(trace=path, time_scale=2.0, input_scale=0.125, output_scale=0.05)
    (load,) = build_loads(options, RunOptions())
    turns = [conversation.turns[0] for conversation in load.conversations]
    one, two = (
        PromptHistory(PromptStyle(ids=range(10**6)), "s").add_prompt(t)["prompt"] for t in turns
    )
    assert [c.start_s for c in load.conversations] == [0, 7]
    assert [(len(one), len(two)), tuple(t.output_tokens for t in turns)] == [(150, 125), (2, 1)]
    assert one[:64] == two[:64] and one[64] != two[64]
