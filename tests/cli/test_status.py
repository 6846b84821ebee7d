"""`kvrelay status`, against simulated clusters and a real one."""

import json
import os
import socket

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from kvrelay.cli import build_app, connection
from kvrelay.cli import status as command
from kvrelay.common.errors import ConfigError
from support.cluster import until
from support.scripted_drafts import ScriptedDrafts
from support.simulation import STEP_TIMES, recurrent_model


def status(url, *flags, columns=80, **variables):
    env = {name: None for name in os.environ if name.lower().endswith("_proxy")}
    env |= {"COLUMNS": str(columns), "KVRELAY_API_KEY": None, **variables}
    arguments = ["status", "--url", url, *flags]
    return CliRunner().invoke(build_app(), arguments, env=env, catch_exceptions=False).output


def test_a_real_cluster_reports_its_work(tiny_cluster):
    tiny_cluster.tokens(list(range(3, 100)), 20, cache_salt="status")

    def report():
        now = json.loads(status(f"{tiny_cluster.url}/v1", "--json", "--window", "60"))
        return all(w["flops_per_s"] and w["memory_bytes_per_s"] for w in now["workers"]) and now

    now = until(report, "both workers' heartbeats", 20)
    assert [worker["role"] for worker in now["workers"]] == ["prefill", "decode"]
    assert now["links"][0]["kv_bytes_per_s"] > 0 and now["itl"]["count"] >= 19
    assert 0 < now["proxy"]["busy"] <= 1 and now["proxy"]["host_cores_used"] > 0
    assert "kvrelay_link_up{" in tiny_cluster.http.get("/metrics").text


@pytest.mark.parametrize("columns", [80, 140])
def test_the_table_has_every_worker_on_a_line_and_ends_with_the_verdict(serve, columns):
    served = serve(*["prefill"] * 2, *["decode"] * 4, node={"blocks": 256})
    served.sim.submit_many(40, 64, 2)
    served.sim.play(20)
    lines = status(served.url, "--window", "2", columns=columns).splitlines()
    for node in served.sim.nodes:
        (row,) = (line.split() for line in lines if line.startswith(node.worker.id))
        assert row[1] == node.worker.role and ("here" in row) == (columns == 140)
        stats = node.handle.stats
        queues = [stats.running, stats.waiting - stats.receiving, stats.receiving]
        assert row[2:4] == [*map(str, queues[:2])] or row[5:8] == [*map(str, queues)]
    assert lines[2].split() == ["KV", "KV", "compute", "memory"]
    assert lines[3].split()[-6:] == ["held", "cached", "busy", "tokens/s", "FLOP/s", "GB/s"]
    assert not lines[4 + len(served.sim.nodes)]
    assert any("and 2 more" in line for line in lines)
    headline = lines.index("Prefill is the bottleneck")
    assert lines[headline + 2] == "Add a prefill worker." and "auto` would" in lines[headline + 3]


def test_steps_targets_the_proxy_and_autos_choices_are_shown(serve):
    node = {"step_times": STEP_TIMES, "target_gap_s": 0.005}
    served = serve("prefill", "decode", node=node, disaggregate="auto")
    sim = served.sim
    sim.lend_cores()
    sim.cores_used |= {"proxy": 0.25, "host": 1.5}
    sim.cluster.counters.update(prefilled_on_decode=3, kept_on_prefill=2)
    sim.play(5)
    output = status(served.url, columns=140)
    for text in (
        f"{sim.nodes[1].worker.id}: 11 ms + 1/token, gap target 5 ms, shared cores",
        "25% busy, 0 ms late; its host uses 1.5 of 2 cores",
        "3 prefilled on decode, 2 kept on prefill",
        "`--target-gap-ms 5` cannot be met",
    ):
        assert text in output


def test_speculation_is_shown_once_a_worker_speculates(serve):
    served = serve("colocated")
    assert "Speculation" not in status(served.url)
    sim = served.sim
    ngram, model = ScriptedDrafts(sim), ScriptedDrafts(sim, drafter="[red]\x1b", max_drafts=4)
    sim.play(1)
    model.decode(10, drafted=4, accepted=3, drafter_s=0.1)
    sim.play(1)
    lines = [" ".join(line.split()) for line in status(served.url, columns=140).splitlines()]
    first = lines.index("Speculation 4.00 tokens/step, 75% accepted")
    assert lines[first + 1 : first + 3] == [
        f"{ngram.node.worker.id}: ngram, up to 3: no drafts",
        rf"{model.node.worker.id}: draft_model [red]\x1b, up to 4: 4.00 tokens/step, 75% accepted, "
        "drafter 25% busy",
    ]


def test_a_start_and_a_replacement_are_shown_under_a_path_prefix(serve):
    served = serve(expected={"prefill": 1, "decode": 1}, supervised=True, prefix="/llm")
    output = status(served.url)
    assert "fake: starting." in output and "Not joined yet: 1 decode" in output
    assert "kvrelay worker" not in output
    sim = served.sim
    sim.add("prefill")
    decoder = sim.add("decode")
    sim.play(2)
    decoder.kill()
    sim.play(2)
    output = status(served.url)
    for text in ("(lost)", "There is no decode worker", "A replacement is on its way"):
        assert text in output


def test_a_drain_is_shown(serve):
    served = serve("colocated")
    assert "fake: serving." in status(served.url)
    served.sim.stopping = True
    assert "fake: stopping." in status(served.url)


def test_a_workers_strings_are_not_obeyed(serve):
    served = serve("colocated")
    handle = served.sim.nodes[0].handle
    handle.hardware = replace(handle.hardware, host="[red]\x1b[2J", notices=("\x1b]0;x\x07",))
    output = status(served.url, columns=140)
    assert "\x1b" not in output and r"[red]\x1b[2J" in output and r"\x1b]0;x\x07" in output


def test_the_key_is_needed_and_sent(serve):
    served = serve("colocated", key="sésame")
    for flags in ([], ["--api-key", "wrong"], ["--watch"]):
        with pytest.raises(ConfigError, match="--api-key"):
            status(served.url, *flags)
    assert "Idle" in status(served.url, "--api-key", "sésame")


@pytest.mark.parametrize("as_json", [True, False])
def test_a_watch_outlives_an_outage(serve, monkeypatch, as_json):
    served = serve("colocated")
    replies = iter([("", 502), None])

    class Clock:
        @staticmethod
        def sleep(_):
            served.reply = next(replies, "no more")
            if served.reply == "no more":
                raise KeyboardInterrupt

    monkeypatch.setattr(command, "time", Clock)
    output = status(served.url, "--watch", *["--json"] * as_json)
    if as_json:
        assert ["error" in json.loads(line) for line in output.splitlines()] == [False, True, False]
    else:
        assert output.count("Idle") == 2 and "answered 502" in output


@pytest.mark.parametrize("reply", [("<html>", 200), ("{}", 200), ("", 404), (b"\xff", 200)])
def test_another_kind_of_server_is_named(serve, reply):
    served = serve()
    served.reply = reply
    with pytest.raises(ConfigError, match="not a kvrelay server"):
        status(served.url)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_the_environments_http_proxy_is_used_unless_the_host_is_excepted(serve, variable):
    served, http_proxy = serve("colocated"), serve()
    http_proxy.reply = ("", 502)
    proxied = {variable: http_proxy.url.removeprefix("http://")}
    with pytest.raises(ConfigError, match="answered 502"):
        status(served.url, **proxied)
    assert "Idle" in status(served.url, **proxied, NO_PROXY="localhost,127.0.0.1")


def test_a_login_in_netrc_does_not_displace_the_key(serve, tmp_path):
    (tmp_path / "netrc").write_text("default login user password other\n")
    served = serve("colocated", key="sesame")
    assert "Idle" in status(served.url, "--api-key", "sesame", NETRC=str(tmp_path / "netrc"))


def test_a_silent_server_times_out_and_its_password_is_not_shown(monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"^cannot reach http://{host}: timed out$"):
            status(f"user:password@{host}", "--api-key", "sesame")


def test_bad_input_names_its_cause():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        for arguments, cause in (
            ([url], "cannot reach"),
            ([url, "--window", "0"], "--window"),
            ([url, "--window", "nan"], "--window"),
            ([url, "--api-key", "a\nb"], "--api-key"),
            ([f"ftp://{url}"], "--url"),
            (["http://127.0.0.1:port"], "--url"),
        ):
            with pytest.raises(ConfigError, match=cause):
                status(*arguments)


def test_the_pool_of_states_has_a_column(serve):
    served = serve("prefill", "decode", model=recurrent_model(), node={"bounded_blocks": 10})
    sim, decoder = served.sim, served.sim.nodes[1]
    for _ in range(3):
        sim.submit(sim.text(5), 50)
    sim.play(10)
    lines = status(served.url, "--window", "2").splitlines()
    (row,) = (line.split() for line in lines if line.startswith(decoder.worker.id))
    assert (lines[3].split()[5], row[5]) == ("states", "30%")
