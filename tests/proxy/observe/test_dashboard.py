"""The dashboard, in a real browser."""

import json
import re
import shutil
from dataclasses import asdict

import pytest
from msgspec.structs import replace

from kvrelay.proxy.backend import Breakdown
from support.scripted_drafts import ScriptedDrafts
from support.simulation import STEP_TIMES

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'
PATIENCE_MS = 30_000


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("needs Chromium")
    quiet = [
        "--disable-background-networking", "--disable-component-update", "--disable-sync",
        "--no-first-run", "--disable-quic",
    ]  # fmt: skip
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def page(browser):
    """Fails its test if a script throws or the page breaks its own policy."""
    page, faults = browser.new_page(reduced_motion="reduce"), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    yield page
    page.close()
    assert faults == []


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def answer(text, reason, failovers):
    end = {
        "choices": [],
        "usage": {"prompt_tokens": 3, "completion_tokens": 9},
        "breakdown": [asdict(Breakdown(workers=["p", "d"], failovers=failovers))],
    }
    choice = {"delta": {"content": text}, "finish_reason": reason}
    return events({"choices": [choice]}, end) + "data: [DONE]\n\n"


def colour(page, selector):
    return page.locator(selector).evaluate("part => getComputedStyle(part).color")


def test_a_prompt_streams_through_a_real_cluster(page, tiny_cluster):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    policy = page.goto(tiny_cluster.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    expect(page.locator(".card")).to_have_count(2)
    page.get_by_label("Prompt").fill("Once upon a time")
    page.get_by_label("Max tokens").fill("12")
    with page.expect_response("**/completions") as answer:
        page.get_by_role("button", name="Send").click()
    assert answer.value.request.post_data_json["stream"]
    route = " → ".join(tiny_cluster.workers(role)[0]["id"] for role in ("prefill", "decode"))
    expect(page.locator("#breakdown")).to_contain_text(route)
    expect(page.locator("#progress")).to_contain_text(re.compile("Max tokens|ended its answer"))
    expect(page.locator("#content")).not_to_be_empty()
    expect(page.locator("#links .flowing")).to_have_count(1)
    expect(page.locator("#ttft .key.p50")).to_contain_text(re.compile(r"\d m?s"))

    page.get_by_label("Max tokens").fill("99999999")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer-error")).to_contain_text("tokens")
    assert all(url.startswith((tiny_cluster.url, "data:")) for url in asked)
    assert not any("/cluster" in url for url in asked)  # which would ping every worker


def test_sixteen_workers_fit_any_width_and_both_schemes(page, serve):
    served = serve(*["prefill"] * 4, *["decode"] * 10, *["colocated"] * 2, node={"blocks": 256})
    served.sim.submit_many(12, 32, 20)
    served.sim.play(10)
    page.goto(served.url)
    expect(page.locator(".card")).to_have_count(16)
    expect(page.locator("#links path")).to_have_count(40)
    expect(page.locator("#headline")).to_have_text(served.sim.monitor.report(10).verdict.headline)
    backgrounds = set()
    for width, scheme in ((1400, "light"), (340, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.evaluate("new Promise(requestAnimationFrame)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    with served.lock:
        served.sim.nodes[0].kill()
        served.sim.play(2)
    expect(page.locator(".card[data-state=lost]")).to_have_count(1)
    expect(page.locator("#links path")).to_have_count(30)


def test_steps_targets_the_proxy_and_autos_choices_are_shown(page, serve):
    node = {"step_times": STEP_TIMES, "target_gap_s": 0.005}
    served = serve("prefill", "decode", node=node, disaggregate="auto")
    served.sim.lend_cores()
    served.sim.cores_used["proxy"] = 0.25
    served.sim.cluster.counters.update(prefilled_on_decode=3, kept_on_prefill=2)
    served.sim.play(5)
    page.goto(served.url)
    expect(page.locator("#decode .steps")).to_have_text(
        "step 11 ms + 1 ms/token · gap target 5 ms, not met · shared cores"
    )
    expect(page.locator("#suggestions code")).to_have_text("--target-gap-ms 5")
    expect(page.locator("#proxy")).to_contain_text("25% busy")
    expect(page.locator("#auto")).to_have_text("Auto: 3 prefilled on decode, 2 kept on prefill.")


def test_speculation_is_shown_once_a_worker_speculates(page, serve):
    served = serve("colocated")
    page.set_viewport_size({"width": 340, "height": 800})
    page.goto(served.url)
    expect(page.locator(".card")).to_have_count(1)
    expect(page.get_by_text("Tokens/step")).to_be_hidden()
    with served.lock:
        sim = served.sim
        _, model = ScriptedDrafts(sim), ScriptedDrafts(sim, drafter=MARKUP, max_drafts=4)
        sim.play(1)
        model.decode(10, drafted=4, accepted=3, drafter_s=0.1)
        sim.play(1)
    expect(page.locator(".drafts")).to_have_text(
        [
            "",
            "ngram, up to 3 · no drafts",
            f"draft_model {MARKUP}, up to 4 · 4.00 tokens/step · 75% accepted · drafter 25% busy",
        ]
    )
    expect(page.locator(".speculation:visible dd")).to_have_text(["4.00", "75%"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_the_key_is_asked_for_and_an_outage_is_shown(page, serve):
    served = serve("colocated", key="sésame")
    page.goto(served.url)
    for key, error in (("wrong", "The server refused that key."), ("sésame", "")):
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#key-error")).to_have_text(error)
    expect(page.locator("#connection")).to_have_text("Live")
    page.reload()
    expect(page.locator(".card")).to_have_count(1)
    expect(page.locator("#relay")).to_be_hidden()

    served.reply = ("", 502)
    expect(page.locator("#outage")).to_contain_text("It answered 502")
    served.reply = None
    expect(page.locator("#outage")).to_be_hidden()
    served.stop()
    expect(page.locator("#connection")).to_have_text("Offline")
    expect(page.locator("#outage")).to_contain_text("The figures below are from")
    assert set(served.paths) == {"/", "/status"}


def test_strings_stay_text_and_a_broken_answer_says_so(page, serve):
    served = serve("colocated")
    handle = served.sim.nodes[0].handle
    handle.id = MARKUP
    handle.hardware = replace(handle.hardware, host=MARKUP, notices=(MARKUP,))
    refusal = {"error": {"message": "this model has no chat template"}}
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=400, json=refusal))
    text = {"choices": [{"text": MARKUP}]}
    bodies = iter([events(text, {"error": {"message": MARKUP}}), events(text)])
    page.route("**/v1/completions", lambda route: route.fulfill(body=next(bodies)))
    page.goto(served.url)
    page.get_by_label("Prompt").fill("Hello")
    page.get_by_role("button", name="Send").click()
    for selector in (".name", ".place", "#notices", "#content", "#answer-error"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0 and page.title() == "kvrelay"

    page.get_by_label("Prompt").press("Control+Enter")
    expect(page.locator("#answer-error")).to_have_text("The answer was cut off.")

    page.route("**/v1/completions", lambda route: None)  # never answered
    page.get_by_role("button", name="Send").click()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    expect(page.locator("#answer-error")).to_be_hidden()


def test_a_start_a_loss_a_stop_and_a_card_are_labelled(page, serve):
    served = serve(expected={"prefill": 1, "decode": 1}, supervised=True)
    page.goto(served.url)
    for selector in ("#headline", "#connection"):
        expect(page.locator(selector)).to_have_text("Starting")
    expect(page.locator(".coming")).to_have_text(["A worker is starting"] * 2)
    starting = colour(page, "#headline")

    sim = served.sim
    with served.lock:
        sim.add("prefill", blocks=48)
        sim.add("decode")
        sim.run()
        sim.submit_many(1, 128, 2)
        sim.play(15)
    for name, value in (("KV held", "0%"), ("KV cached", "67%"), ("Memory traffic", "B/s")):
        expect(page.locator("#prefill .rates div", has_text=name)).to_contain_text(value)

    with served.lock:
        sim.nodes[1].kill()
        sim.play(60)
    expect(page.locator("#headline")).to_have_text("There is no decode worker")
    expect(page.locator("#decode .coming")).to_have_text("A replacement is starting")
    assert colour(page, "#headline") == colour(page, ".card[data-state=lost] .state") != starting

    sim.stopping = True
    expect(page.locator("#connection")).to_have_text("Stopping")


def test_the_page_recovers_from_an_outage_or_a_bad_key_while_it_is_locked(page, serve):
    served = serve("colocated", key="sesame")
    page.clock.install()
    page.goto(served.url)
    for key, error in (("ses\x01ame", "control"), ("wrong", "refused"), (" ", "blank")):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#key-error")).to_contain_text(error)

    page.get_by_label("API key").fill("ses")
    for reply, state in ((("", 502), "Offline"), (None, "Locked"), (("{}", 200), "Offline")):
        served.reply = reply
        page.clock.fast_forward(3000)
        expect(page.locator("#connection")).to_have_text(state)
    served.reply = None
    expect(page.locator("#connection")).to_have_text("Locked")  # a hidden field may have focus
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("ame\n")
    expect(page.locator("#connection")).to_have_text("Live")


@pytest.mark.parametrize("slash", ["", "/"])
def test_the_page_works_under_a_path_prefix(page, serve, slash):
    served = serve("colocated", prefix="/llm")
    page.goto(served.url + slash)
    page.get_by_label("Prompt").fill("Hello")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer-error")).to_contain_text("404")  # a scene has no such route
    assert set(served.paths) == {f"/llm{slash}", "/llm/status", "/llm/v1/chat/completions"}


@pytest.mark.parametrize(("width", "height"), [(1366, 760), (360, 640)])
def test_an_answer_is_in_view_says_why_it_ended_and_survives_a_second_tap(
    page, serve, width, height
):
    page.set_viewport_size({"width": width, "height": height})
    asked = []
    page.route("**/v1/chat/completions", lambda route: asked.append(route))
    page.goto(serve("prefill", "decode").url)
    page.get_by_label("Prompt").fill("Hello")
    send, progress = page.get_by_role("button", name="Send"), page.locator("#progress")

    def ask():
        send.evaluate("button => button.scrollIntoView({block: 'end'})")
        box, count = send.bounding_box(), len(asked)
        with page.expect_request("**/completions"):
            for taps in (1, 2):
                page.mouse.move(box["x"] + 2, box["y"] + 2)
                page.mouse.down(click_count=taps)
                page.mouse.up(click_count=taps)
        expect(progress).to_contain_text("Waiting")
        assert len(asked) == count + 1
        return asked[-1]

    for reason, failovers, ending in (
        ("length", 0, "The answer reached Max tokens."),
        ("stop", 1, "The model ended its answer. It resumed after a worker or a link was lost."),
    ):
        ask().fulfill(body=answer("line\n" * 100, reason, failovers))
        expect(progress).to_have_text(ending)
        for selector in ("#answer", "#progress", "#breakdown"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)

    ask().fulfill(status=503, json={"error": {"message": "No worker came."}})
    expect(page.locator("#answer-error")).to_be_in_viewport(ratio=0.99)

    ask()
    page.get_by_role("button", name="Stop").click()
    expect(progress).to_have_text("You stopped the answer.")

    route = ask()  # a reader who scrolls away is left there
    page.evaluate("scrollTo(0, 0); new Promise((done) => (onscroll = done))")
    route.fulfill(body=answer("line\n" * 100, "stop", 0))
    expect(progress).to_contain_text("ended")
    assert page.evaluate("new Promise(requestAnimationFrame).then(() => scrollY)") == 0
