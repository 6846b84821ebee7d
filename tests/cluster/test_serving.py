"""The engine and the hand-over, in real processes. `tiny_cluster` gives the undisturbed answers."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.cluster import until

B = 16


@contextlib.contextmanager
def unread_request(cluster, body):
    """Sends a request, reads nothing, and hangs up at the end."""
    payload = json.dumps(body).encode()
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(payload)}\r\n\r\n"
    )
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", cluster.port))
        connection.sendall(head.encode() + payload)
        yield


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B, 2 * B + 1])
def test_prompts_around_block_edges(tight, tiny_cluster, text, length):
    prompt = text(length)
    same = tiny_cluster.tokens(prompt)
    cold, warm = tight.complete(prompt), tight.complete(prompt)
    assert [cached_tokens(cold), cached_tokens(warm)] == [0, (length - 1) // B * B]
    assert cold["choices"][0]["token_ids"] == warm["choices"][0]["token_ids"] == same
    assert tight.all_at_once([prompt] * 8) == [same] * 8


def test_salts_decide_what_is_computed_and_what_is_sent(tiny_cluster, text):
    prompt, seen = text(3 * B + 1), []
    (decoder,) = tiny_cluster.workers("decode")
    for salt in ("a", "a", "b", None):
        before = tiny_cluster.total("kv_bytes_received")
        cached = cached_tokens(tiny_cluster.complete(prompt, cache_salt=salt))
        sent = (tiny_cluster.total("kv_bytes_received") - before) // decoder["block_bytes"]
        seen.append((cached, sent))
    assert seen == [(0, 4), (3 * B, 1), (0, 4), (0, 4)]
    assert tiny_cluster.total("tokens_prefilled", "decode") == 0


def test_answers_that_end_at_the_hand_over(tight, text):
    prompt = text(20)
    tokens = tight.tokens(prompt)
    for fields, count, reason in [
        ({"max_tokens": 1}, 1, "length"),
        ({"max_tokens": 2}, 2, "length"),
        ({"stop_token_ids": tokens[:1]}, 1, "stop"),
    ]:
        answer = tight.complete(prompt, **fields)
        assert answer["usage"]["completion_tokens"] == count
        assert answer["choices"][0]["finish_reason"] == reason


def test_a_stop_string_across_the_first_two_tokens(tight, text):
    a, b = tight.http.post("/tokenize", json={"prompt": "X#"}).json()["tokens"]
    steer = {"logit_bias": {a: 100, b: 60}, "repetition_penalty": 2}
    prompt = [token for token in text(20) if token not in (a, b)]
    assert tight.complete(prompt, 2, **steer)["choices"][0]["text"] == "X#"
    answer = tight.complete(prompt, 200, stop="X#", **steer)
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == ("", "stop")
    assert answer["usage"]["completion_tokens"] == 2


def test_twelve_requests_in_a_pool_that_fits_three(tight, tiny_cluster, text):
    prompts, before = [text(2 * B) for _ in range(12)], tight.total("preemptions")
    fields = {"temperature": 1, "seed": 3, "structured_outputs": {"regex": "[a-z ]{900}"}}
    ours, same = (
        cluster.complete(prompts, 8 * B, ignore_eos=False, **fields)["choices"]
        for cluster in (tight, tiny_cluster)
    )
    assert ours == same
    assert tight.total("preemptions") > before


def test_two_prompts_of_most_of_the_pool(tight, tiny_cluster, text):
    prompts = [text(18 * B), text(18 * B), *(text(5) for _ in range(6))]
    assert tight.all_at_once(prompts) == tiny_cluster.all_at_once(prompts)


def test_a_prompt_that_no_pool_could_hold(tight, text):
    response = tight.http.post("/v1/completions", json=tight.body(text(481), 1, stream=True))
    assert response.status_code == 400 and "480" in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "phase", ["queued", "waiting for a grant", "prefill", "transfer", "decode"]
)
def test_a_hang_up_frees_everything(tight, tiny_cluster, gates, text, phase, stream):
    what, role, ahead, (key, watched) = {
        "queued": ("step", "prefill", 100, ("waiting", "prefill")),
        "waiting for a grant": ("step", "prefill", 400, ("waiting", "decode")),
        "prefill": ("step", "prefill", 0, ("running", "prefill")),
        "transfer": ("transfer", "prefill", 0, ("transfers", "decode")),
        "decode": ("step", "decode", 0, ("running", "decode")),
    }[phase]
    decoded = tight.total("tokens_decoded")
    with gates.holding(what, tight.workers(role)), contextlib.ExitStack() as clients:
        if ahead:
            clients.enter_context(unread_request(tight, tight.body(text(ahead), 50)))
            until(lambda: tight.total("running", "prefill"), "the request ahead")
        before = tight.total(key, watched)
        clients.enter_context(unread_request(tight, tight.body(text(100), 200, stream=stream)))
        until(lambda: tight.total(key, watched) > before, phase)
        clients.close()
        until(lambda: not tight.total("running") + tight.total("waiting"), "the cancel", 20)
    assert tight.total("tokens_decoded") - decoded <= 2
    prompt = text(440)  # it needs the blocks that the cancelled transfers held
    assert tight.tokens(prompt) == tiny_cluster.tokens(prompt)


def test_a_step_longer_than_the_worker_timeout_is_no_death(tight, tiny_cluster, gates, text):
    prompts, (decoder,) = [text(9) for _ in range(10)], tight.workers("decode")
    with ThreadPoolExecutor() as threads:
        with gates.holding("step", [decoder]):
            answers = threads.submit(tight.all_at_once, prompts)
            until(lambda: tight.total("waiting", "decode") >= 4, "a backlog")
            with pytest.raises(TimeoutError):
                answers.result(timeout=3)
            assert tight.health() == 200
        assert answers.result() == tiny_cluster.all_at_once(prompts)
    assert tight.workers("decode")[0]["id"] == decoder["id"]


def test_past_the_bound_a_request_gets_429_and_the_admitted_ones_finish(tight, gates, text):
    with ThreadPoolExecutor() as threads:
        with gates.holding("step", tight.workers("prefill")):
            admitted = threads.submit(tight.complete, [text(5) for _ in range(40)])
            until(lambda: tight.describe()["requests_open"] == 40, "a full queue")
            batch = tight.body([text(5), text(5)], 2, stream=True)
            response = tight.http.post("/v1/completions", json=batch)
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
            assert tight.http.get("/v1/models").is_success
            assert tight.http.post("/tokenize", json={"prompt": "a"}).is_success
            lone = threads.submit(tight.tokens, text(5))
            until(lambda: tight.describe()["requests_open"] == 41, "a lone prompt")
        assert len(lone.result()) == 8
        assert len(admitted.result()["choices"]) == 40


def test_a_client_that_never_reads_holds_no_blocks_and_blocks_nobody(tiny_cluster, text):
    body = tiny_cluster.body(text(5), 1000, n=16, logprobs=20, temperature=1, stream=True)
    decoded = tiny_cluster.total("tokens_decoded")
    with unread_request(tiny_cluster, body):
        until(lambda: tiny_cluster.total("tokens_decoded") - decoded >= 15_999, "the whole answer")
        until(lambda: not tiny_cluster.total("blocks_held"), "its blocks to be freed")
        assert len(tiny_cluster.tokens(text(5))) == 8
        assert tiny_cluster.describe()["requests_open"] == 1
    tiny_cluster.wait_clean()


def test_an_ambiguous_grammar_fails_alone_and_loses_no_worker(tiny_cluster, text):
    ids = [worker["id"] for worker in tiny_cluster.workers()]
    sampled = {"temperature": 1, "seed": 1, "ignore_eos": False}
    ordinary = sampled | {"guided_json": {"type": "array", "items": {"type": "integer"}}}
    prompt, grammar = text(5), 'start: e "!"\ne: e e | /[a-z ]/'
    alone = tiny_cluster.tokens(prompt, 30, **ordinary)
    no_end = {
        str(token): -100
        for token in tiny_cluster.tokens([5], 1, guided_regex="!", ignore_eos=False)
    }
    body = tiny_cluster.body(
        text(5), 1500, n=2, guided_grammar=grammar, logit_bias=no_end, **sampled
    )
    with ThreadPoolExecutor() as threads:
        costly = threads.submit(tiny_cluster.http.post, "/v1/completions", json=body)
        while wait([costly], timeout=0.5).not_done:
            assert tiny_cluster.tokens(prompt, 30, **ordinary) == alone
    assert costly.result().status_code == 400 and "takes too long" in costly.result().text
    assert [worker["id"] for worker in tiny_cluster.workers()] == ids
    tiny_cluster.wait_clean()


def test_heavy_load_is_no_death_and_health_stays_200(tiny_cluster, text):
    ids = [worker["id"] for worker in tiny_cluster.workers()]
    batches, statuses = [[text(30) for _ in range(700)] for _ in range(3)], set()
    with ThreadPoolExecutor() as threads:
        answers = [threads.submit(tiny_cluster.complete, batch, 20) for batch in batches]
        while wait(answers, timeout=0.05).not_done:
            statuses.add(tiny_cluster.health())
    assert statuses == {200}
    assert [a.result()["usage"]["completion_tokens"] for a in answers] == [700 * 20] * 3
    assert [worker["id"] for worker in tiny_cluster.workers()] == ids
    tiny_cluster.wait_clean()
