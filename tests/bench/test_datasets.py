"""Files of real prompts: how they are read, and what `kvrelay bench` sends of them."""

import gzip
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from kvrelay.bench.flags import LoadOptions, RunOptions
from kvrelay.bench.loads.workloads import build_loads
from kvrelay.common.errors import ConfigError


def said(role, content):
    return {"role": role, "content": content}


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def lines(*entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


CHAT = [said("system", "s"), said("user", "où"), said("assistant", "a"), said("user", "b")]
SHAREGPT = sharegpt(("system", "s"), ("gpt", "cut"), ("human", "où"), ("gpt", "a"), ("human", "b"))
WORDS = Tokenizer(models.WordLevel({"?": 0}, "?"))
WORDS.pre_tokenizer = pre_tokenizers.WhitespaceSplit()


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def load(path, tokenizer=None, endpoint="completions", **flags):
    run = RunOptions(endpoint=endpoint)
    (built,) = build_loads(LoadOptions(dataset=path, **flags), run, tokenizer)
    return built


def requests(built):
    return [conversation.turns[0].real.fields for conversation in built.conversations]


def limits(built):
    return [conversation.turns[0].output_tokens for conversation in built.conversations]


@pytest.mark.parametrize(
    "content",
    [
        lines({"prompt": "où\u2028"}, "b"),
        "\ufeff\r\n" + lines("où\u2028", {"prompt": "b", "messages": None}).replace("\n", "\r\n"),
        json.dumps(["où\u2028", {"prompt": "b"}]),
        json.dumps({"prompt": "où\u2028"}, indent=2) + "\n" + lines({"body": {"prompt": "b"}}),
    ],
)
def test_plain_prompts(write, content):
    built = load(write(content))
    assert requests(built) == [{"prompt": "où\u2028"}, {"prompt": "b"}]
    assert not built.dataset.chat


@pytest.mark.parametrize(
    "content",
    [
        lines({"messages": CHAT}) * 2,
        lines(CHAT, [*CHAT, said("assistant", "the answer")]),
        lines({"prompt": "où", "messages": CHAT}, {"system": "s", "conversation": CHAT[1:]}),
        json.dumps([CHAT, {"prompt": [message | {"name": None} for message in CHAT]}]),
        json.dumps([SHAREGPT, sharegpt(), sharegpt(("gpt", "alone")), SHAREGPT], indent=1),
        lines(SHAREGPT, SHAREGPT["conversations"]),
    ],
)
def test_conversations_are_sent_up_to_their_last_user_turn(write, content):
    built = load(write(content))
    assert requests(built) == [{"messages": CHAT}] * 2
    assert built.dataset.chat


def test_the_chat_endpoint_makes_messages_of_plain_prompts(write):
    path = write(gzip.compress(lines("a", {"turns": ["b", "later"]}).encode()), "data.jsonl.gz")
    with pytest.raises(ConfigError, match=r"prompt \(line 1\) and a conversation \(line 2\)"):
        load(path)
    assert requests(load(path, endpoint="chat")) == [{"messages": [said("user", t)]} for t in "ab"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", " holds no prompt"),
        (lines(sharegpt(("gpt", "a"))), " holds no prompt .* 1 with no user turn"),
        ('"a"\n\nWhy?\n', ", line 3, .*needs double quotes"),
        ('"a"\n{"prompt": "b"\n{"prompt": "c"}', ", line 2, .*not valid JSON"),
        ('"a" "b"', ", line 1, column 5: a line may hold only one"),
        ('[\n"a",\n"b"', ", line 3, .*needs a comma or its ]"),
        ('["a"]\n["b"]', ", line 2, .*must be the whole file"),
        ("[" * 100_000, ", line 1, .*cannot be read"),
        ('[\n"a", "b",\n7]', ", line 3, entry 3: expected a text, .* not 7"),
        ('{"text": "a", "id": 1}', ', line 1: expected "prompt", .* it has "text", "id"'),
        ('"a"\n""', ', line 2: "prompt" is empty'),
        ('{"messages": "a"}', ', line 1: "messages" must be a list, not "a"'),
        ('{"prompt": [5, 6]}', ', line 1: message 1 needs "role"'),
        (lines([said("user", "a"), said("robot", "b")]), ', line 1: message 2 .* role "robot"'),
        (lines([said("user", 5)]), ', line 1: message 1 has no text .* "content"'),
        (lines(sharegpt(("Alice", "a"))), ', line 1: message 1 is from "Alice"'),
        ('{"prompt": "a", "max_tokens": 0}', ', line 1: "max_tokens" must be a whole number'),
        ('{"prompt": "a", "max_tokens": true}', ', line 1: "max_tokens" must be a whole number'),
        ('{"prompt": "a", "top_p": Infinity}', ', line 1: "top_p" must be a number'),
        ('"a"\n"\\ud83d"', ", line 2: .*half of a character"),
        (b'"a"\n' * 5000 + '"où"'.encode("latin-1"), ", line 5001: this is not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_line(write, content, cause):
    with pytest.raises(ConfigError, match=f"data.jsonl{cause}"):
        load(write(content))


def test_a_flag_overrides_an_entry_and_an_entry_the_default(write):
    path = write(
        lines(
            {"prompt": "a", "max_tokens": 5.0, "temperature": 0.3, "stop": ["x"], "id": 1},
            {"prompt": "b", "output_tokens": "6", "temperature": float("nan")},
            "c",
        )
    )
    plain, flagged = load(path), load(path, output_len="9", temperature=0.0)
    assert (limits(plain), limits(flagged)) == ([5, 6, 256], [9, 9, 9])
    assert requests(plain)[:2] == [
        {"prompt": "a", "temperature": 0.3, "stop": ["x"]},
        {"prompt": "b"},
    ]
    assert requests(flagged)[0] == {"prompt": "a", "stop": ["x"]}
    assert plain.dataset.notes == ("Keys that are not sent: id.",)


def test_which_prompts_are_taken(write):
    path = write(lines(*map(str, range(1200))))

    def taken(**flags):
        return [int(fields["prompt"]) for fields in requests(load(path, **flags))]

    assert taken() == list(range(1000))
    assert taken(num_prompts=1202) == [*range(1200), 0, 1]
    drawn = taken(num_prompts=20, shuffle=True)
    assert max(drawn) > 20 and drawn == taken(num_prompts=20, shuffle=True)
    assert drawn != taken(num_prompts=20, shuffle=True, seed=1)


def test_a_tokenizer_gives_lengths_to_choose_by(write):
    pairs = [("a b", "1 2 3"), ("a b c d e", "1"), ("a b", ""), ("a b c", "1 2")]
    path = write(json.dumps([sharegpt(("human", q), ("gpt", a)) for q, a in pairs]))
    built = load(path, WORDS, input_len="2-4", output_len="recorded")
    assert limits(built) == [3, 2]
    assert [conversation.context_tokens for conversation in built.conversations] == [5, 5]
    assert built.dataset.notes == (
        "Left out: 1 outside --input-len 2-4, 1 with no recorded answer.",
    )


@pytest.mark.parametrize(
    ("flags", "run", "cause"),
    [
        ({"turns": 2}, {}, "--turns does not apply to --dataset"),
        ({"workload": ["solo"]}, {}, "--workload does not apply to --dataset"),
        ({"time_scale": 0.0}, {}, "--time-scale does not apply to --dataset"),
        ({"input_len": "9"}, {}, "--input-len needs --tokenizer"),
        ({"output_len": "recorded"}, {}, "--output-len recorded needs --tokenizer"),
        ({}, {"prompt_format": "ids"}, "--prompt-format ids contradicts"),
        ({"dataset": None, "ignore_eos": True}, {}, "--ignore-eos needs --dataset"),
        ({"dataset": None, "shuffle": True}, {}, "--shuffle needs --dataset"),
    ],
)
def test_flags_that_do_not_go_with_it(write, flags, run, cause):
    with pytest.raises(ConfigError, match=cause):
        build_loads(LoadOptions(**{"dataset": write('"a"')} | flags), RunOptions(**run))


def test_commands_that_refuse_it(kvrelay, write):
    path = write('"a"')
    with pytest.raises(ConfigError, match="already uses"):
        kvrelay("compare", "shape:tiny", "--dataset", path, "--output", path)
    with pytest.raises(ConfigError, match="--dataset does not apply to --simulate"):
        kvrelay("compare", "shape:tiny", "--dataset", path, "--simulate")


def end_early(exchange):
    exchange.tokens(2)
    exchange.finish("stop")


def test_both_servers_get_the_same_requests_and_a_cold_cache(bench, server, other_server, write):
    for each in (server, other_server):
        each.script, each.card["owned_by"] = end_early, "vllm"
    flags = "--num-prompts 3 --max-concurrency 1 --temperature 0.7 --repeat 2"
    path = write(lines(CHAT, [said("user", "c")]))
    outcome, result = bench(flags, "--dataset", path, "--against", other_server.url)
    ours, theirs = ([exchange.body for exchange in each.seen] for each in (server, other_server))
    salts = [body.pop("cache_salt") for body in (*ours, *theirs)]
    assert ours == theirs and ours[:3] == ours[3:]
    assert salts[0] == salts[1] and len(set(salts)) == 8  # for each pass over the file
    assert len({body["seed"] for body in ours}) == 3
    assert {exchange.handler.path for exchange in server.seen} == {"/v1/chat/completions"}
    wanted = {"messages": CHAT, "max_tokens": 256, "temperature": 0.7, "top_k": 0, "top_p": 1.0}
    assert wanted.items() <= ours[0].items() and "ignore_eos" not in ours[0]
    assert [r["entry"] for r in result["runs"][0]["requests"]] == ["line 1", "line 2", "line 1"]
    assert outcome.exit_code == 0 and "6 of 6 answers had the same text" in outcome.stdout
    assert not any(text in outcome.stdout for text in ("shorter", "planned", "cache", "drafted"))
    assert "sent again in turn" in outcome.stderr


def test_beside_llama_cpp_no_prompt_shares_a_prefix(bench, server, other_server, write):
    server.card["owned_by"], other_server.card["owned_by"] = "kvrelay", "llamacpp"
    server.script = end_early
    flags = "--output-len 3 --repeat 1 --ignore-eos"
    outcome, _ = bench(flags, "--dataset", write(lines("a", "b")), "--against", other_server.url)
    assert len({exchange.body["cache_salt"] for exchange in server.seen}) == 2
    body = other_server.seen[0].body
    assert body["cache_prompt"] is False and body["ignore_eos"] and "top_k" not in body
    assert "0 of 2 answers had the same text" in outcome.stdout
    assert "did not do the same work" in outcome.stdout
    assert "2 answers were shorter" in outcome.stdout


def test_a_strict_server_and_a_prompt_that_fails(bench, server, write):
    def objection(exchange):
        unknown = {"cache_salt", "ignore_eos"} & exchange.body.keys()
        return (400, "no") if unknown or exchange.body["prompt"] == "long" else None

    server.objection, server.script = objection, lambda exchange: exchange.finish("stop")
    path = write(lines("a", "long"))
    outcome, result = bench("", "--dataset", path)
    assert (outcome.exit_code, result["completed"], result["failed"]) == (1, 1, 1)
    for text in ("failed are at line 2", "may hit its prefix cache", "ended at their first token"):
        assert text in outcome.stdout
    with pytest.raises(ConfigError, match="refuses the field ignore_eos"):
        bench("--ignore-eos", "--dataset", path)


def test_a_server_that_had_the_prompts_cached_all_the_same(bench, server, write):
    usage = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 32}}
    server.script = lambda exchange: (exchange.tokens(2), exchange.finish("stop", usage=usage))
    server.card["owned_by"] = "vllm"
    assert "prefix cache already" in bench("", "--dataset", write('"a"'))[0].stdout


def test_a_request_that_cannot_fit_is_refused_by_its_line(bench, server, write):
    with pytest.raises(ConfigError, match=r"data\.jsonl, line 2: the request has 5,000 tokens"):
        bench("", "--dataset", write(lines("a", {"prompt": "b", "max_tokens": 5000})))
    assert not server.seen


def test_a_sweep_sends_the_same_prompts_cold_at_each_rate(bench, server, write):
    flags = "--sweep --request-rate 100 --sweep-steps 2 --ttft-limit-ms 1e6 --tpot-limit-ms 1e6"
    _, result = bench(flags, "--output-len", 3, "--dataset", write(lines("a", "b")))
    assert [run["offered_rate"] for run in result["runs"]] == [100, 200]
    assert sorted(exchange.body["prompt"] for exchange in server.seen) == list("aabb")
    assert len({exchange.body["cache_salt"] for exchange in server.seen}) == 2
