"""--speculative-config on the commands that start workers of their own."""

import json

import pytest

from support.cluster import Client, Command, free_port, until

TINY = ("shape:tiny", "--load-format", "dummy")
PROMPT = list(range(5, 45))

pytestmark = pytest.mark.long


def test_workers_that_differ_in_it_join_one_proxy_which_cannot_be_profiled(tmp_path):
    config = tmp_path / "worker.yaml"
    config.write_text(
        "speculative-config: {model: 'shape:tiny', num_speculative_tokens: 3, adaptive: false}"
    )
    port, address = free_port(), f"127.0.0.1:{free_port()}"
    worker = ("worker", *TINY, "--join", address, "--device", "cpu", "--threads", 1, "--role")
    with (
        Command("proxy", *TINY, "--port", port, "--listen", address, "--prefill", 1, "--decode", 1)
        as proxy,
        Command(*worker, "prefill"),
        Command(*worker, "decode", "--config", config),
    ):  # fmt: skip
        until(lambda: "from shape:tiny, on 1 of 2 workers" in proxy.output, "the summary")
        client = Client(port, TINY[0])
        with client.http:
            client.tokens(PROMPT, 40)
            assert sum(client.workers("decode")[0]["accepted_tokens"]) > 20  # it drafts for itself
        with Command("bench", "--url", client.url, "--save-profile", tmp_path / "p.json") as bench:
            assert bench.process.wait(120) == 1
            assert "needs workers without --speculative-config" in bench.output


def test_compare_gives_it_to_its_servers(tmp_path):
    flag = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')
    load = ("--input-len", 20, "--output-len", 4, "--num-prompts", 2, "--shape", "1c:16")
    with Command(
        "compare", *TINY, "--device", "cpu", *flag, *load, "--output", tmp_path / "c"
    ) as c:
        assert c.process.wait(240) == 0
    (run,) = json.loads((tmp_path / "c").read_bytes())["runs"]
    assert [worker["speculative_method"] for worker in run["server"]["workers"]] == ["ngram"]
