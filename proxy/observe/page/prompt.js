// The box in which to try a prompt: streams the answer, then shows where its time went.

async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The answer was cut off.");
}

async function startAnswer(call, signal) {
  const chat = byId("mode").value === "chat";
  const text = byId("prompt").value;
  const body = {
    ...(chat ? { messages: [{ role: "user", content: text }] } : { prompt: text }),
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
    return_breakdown: true,
  };
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const message = refusal?.error?.message ?? `The server answered ${response.status}.`;
  if (chat && message.includes("no chat template")) {
    byId("mode").value = "text";
    return startAnswer(call, signal);
  }
  throw new Error(message);
}

function showBreakdown({ usage, breakdown: [parts] }, firstMs, lastMs) {
  const tokens = usage.completion_tokens;
  setFigures(byId("breakdown"), [
    ["First token", duration(firstMs)],
    ["Time per token", duration(tokens > 1 ? (lastMs - firstMs) / (tokens - 1) : null)],
    ["Tokens", `${usage.prompt_tokens} in, ${tokens} out`],
    ["Queue", duration(parts.queue_ms)],
    ["Wait for decode", duration(parts.decode_wait_ms)],
    ["Prefill", duration(parts.prefill_ms)],
    ["KV transfer", `${scaled(parts.kv_bytes, "B")} in ${duration(parts.transfer_ms)}`],
    ["Decode", duration(parts.decode_ms)],
    ["Workers", parts.workers.join(" → ")],
  ]);
}

function describeEnding(reason, failovers) {
  const ending = reason === "length" ? "The answer reached Max tokens." : "The model ended its answer.";
  const times = failovers > 1 ? ` ${failovers} times` : "";
  return failovers ? `${ending} It resumed${times} after a worker or a link was lost.` : ending;
}

/** Returns the sentence that says how the answer ended. */
async function streamAnswer(call, signal) {
  const beganMs = performance.now();
  const response = await startAnswer(call, signal);
  const answer = byId("answer");
  let [firstMs, lastMs, reason, failovers] = [null, null, null, 0];
  for await (const event of serverEvents(response)) {
    if (event.error) throw new Error(event.error.message);
    const following = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 24;
    for (const choice of event.choices) {
      lastMs = performance.now() - beganMs;
      firstMs ??= lastMs;
      reason = choice.finish_reason ?? reason;
      if (choice.delta?.reasoning_content) byId("reasoning").append(choice.delta.reasoning_content);
      byId("content").append(choice.text ?? choice.delta?.content ?? "");
      answer.hidden = false;
      setText(byId("progress"), "Answering…");
    }
    if (following) answer.scrollTop = answer.scrollHeight;
    if (event.breakdown) {
      showBreakdown(event, firstMs, lastMs);
      failovers = event.breakdown[0].failovers;
    }
  }
  return describeEnding(reason, failovers);
}

/** Returns a function that keeps a panel's end in view as the page grows, until the user scrolls up. */
function followEnd(panel) {
  let [following, lastY] = [false, 0];
  const follow = () => {
    if (following) panel.scrollIntoView({ block: "end" });
    lastY = scrollY;
  };
  addEventListener("scroll", () => {
    if (scrollY < lastY && panel.getBoundingClientRect().bottom > innerHeight) following = false;
  });
  new ResizeObserver(() => panel.getBoundingClientRect().bottom > innerHeight && follow()).observe(document.body);
  return () => {
    [following, lastY] = [true, scrollY];
    if (panel.getBoundingClientRect().bottom > innerHeight) follow();
  };
}

/** `call` is `fetch` with the API key. */
function setUpPrompt(call) {
  let running = null;
  const setRunning = (controller) => {
    running = controller;
    byId("send").disabled = running !== null;
    byId("stop").disabled = running === null;
  };
  const showEnd = followEnd(byId("try"));
  byId("stop").addEventListener("click", () => running?.abort());
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
  });
  // A quick answer may have ended before the second tap comes.
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  byId("try").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    for (const id of ["reasoning", "content", "answer-error", "breakdown"]) byId(id).replaceChildren();
    byId("answer").hidden = true;
    setText(byId("progress"), "Waiting for the first token…");
    setRunning(new AbortController());
    showEnd();
    try {
      setText(byId("progress"), await streamAnswer(call, running.signal));
    } catch (error) {
      const reason = error instanceof TypeError ? "The connection failed." : error.message;
      setText(byId("progress"), running.signal.aborted ? "You stopped the answer." : "");
      setText(byId("answer-error"), running.signal.aborted ? "" : reason);
    } finally {
      setRunning(null);
    }
  });
}
