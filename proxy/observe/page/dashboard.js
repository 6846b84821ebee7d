// Polls /status, asks for the API key when that is refused, and shows when the server is down.

const POLL_MS = 1000;
const LOCKED_POLL_MS = 3000; // each such poll is a refusal in the server's log
const TIMEOUT_MS = 4000;
const KEY_ITEM = "kvrelay-api-key";
const CONNECTIONS = { live: "Live", starting: "Starting", stopping: "Stopping", unready: "Not serving", down: "Offline", locked: "Locked" };
const BAD_HEADER = [400, 431]; // how a server refuses a key that it cannot even read
// Under a path prefix, the page may have been opened without its last slash.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");

/** A browser may be set to refuse storage. The key then lasts until the page is left. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

/** Sets text in which backticks enclose code. */
function setProse(target, prose) {
  const parts = prose.split("`");
  if (target.textContent === parts.join("")) return;
  target.replaceChildren(...parts.map((text, i) => (i % 2 ? element("code", "", text) : text)));
}

function showVerdict({ verdict, ...report }) {
  byId("verdict").dataset.bottleneck = verdict.bottleneck;
  byId("verdict").dataset.severity = verdict.severity;
  setText(byId("headline"), verdict.headline);
  setText(byId("evidence"), verdict.evidence);
  setProse(byId("advice"), verdict.advice);
  syncChildren(byId("suggestions"), report.suggestions, (text) => text, () => element("p", ""), setProse);
  setText(byId("open"), figure(report.requests_open));
  setText(byId("waiting"), figure(report.requests_waiting));
  setText(byId("request-rate"), figure(report.requests_per_s));
  setText(byId("output-rate"), figure(report.output_tokens_per_s));
  setText(byId("cached"), percent(report.cached_share));
  for (const part of document.querySelectorAll(".speculation")) part.hidden = !report.speculation;
  if (report.speculation) {
    setText(byId("tokens-per-step"), ratio(report.speculation.tokens_per_step));
    setText(byId("acceptance"), percent(report.speculation.acceptance));
  }
}

function showConnection(state) {
  document.body.dataset.connection = state;
  setText(byId("connection"), CONNECTIONS[state]);
  const newlyLocked = state === "locked" && byId("unlock").hidden;
  byId("unlock").hidden = state !== "locked";
  if (newlyLocked) byId("key").focus();
  byId("outage").hidden = state !== "down";
}

class Dashboard {
  key = withStorage((storage) => storage.getItem(KEY_ITEM));
  report = null;
  updatedAt = null;
  wake = () => {};

  call(path, options) {
    const headers = { ...options.headers };
    // A header holds bytes, and the server compares those of the key's UTF-8.
    if (this.key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`;
    return fetch(ROOT + path, { ...options, headers });
  }

  draw() {
    document.querySelector("main").hidden = this.report === null;
    if (this.report === null) return;
    setText(byId("model"), this.report.model);
    setText(byId("window"), `Rates, quantiles and the verdict cover the last ${Math.round(this.report.window_s)} s.`);
    showVerdict(this.report);
    drawLatency("ttft", this.report);
    drawLatency("itl", this.report);
    drawWorkers(this.report);
    drawProxy(this.report);
  }

  /** One request at a time, and none while the tab is hidden. */
  async poll() {
    for (;;) {
      const key = this.key;
      if (!document.hidden) await this.refresh(key).catch((error) => this.showOutage(error));
      if (this.key && this.key !== key) continue; // it was entered during that request
      await new Promise((resolve) => {
        this.wake = resolve;
        setTimeout(resolve, byId("unlock").hidden ? POLL_MS : LOCKED_POLL_MS);
      });
    }
  }

  async refresh(key) {
    const response = await this.call("status?history=true", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (key !== this.key) return;
    if (response.status === 401 || (key && BAD_HEADER.includes(response.status))) return this.lock();
    if (!response.ok) throw new Error(`It answered ${response.status}.`);
    const report = await response.json();
    if (!report?.verdict) throw new Error("It answered with no report.");
    if (key) withStorage((storage) => storage.setItem(KEY_ITEM, key));
    [this.report, this.updatedAt] = [report, new Date()];
    const state = report.healthy ? "live" : report.starting ? "starting" : "unready";
    showConnection(report.stopping ? "stopping" : state);
    this.draw();
  }

  showOutage(error) {
    const cause = error.name === "Error" ? `${error.message} ` : "";
    const stale = this.report ? `The figures below are from ${this.updatedAt.toLocaleTimeString()}. ` : "";
    setText(byId("outage-detail"), `${cause}${stale}This page keeps trying.`);
    showConnection("down");
  }

  lock() {
    if (this.key) setText(byId("key-error"), "The server refused that key.");
    withStorage((storage) => storage.removeItem(KEY_ITEM));
    this.key = this.report = null;
    this.draw();
    showConnection("locked");
  }

  unlock(key) {
    const sendable = /^\P{Cc}+$/u.test(key);
    setText(byId("key-error"), sendable ? "" : "A key cannot be blank, or hold a control character.");
    byId("key").value = "";
    if (!sendable) return;
    this.key = key;
    this.wake();
  }
}

const dashboard = new Dashboard();
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  dashboard.unlock(byId("key").value.trim());
});
addEventListener("resize", () => dashboard.draw());
setUpPrompt((path, options) => dashboard.call(path, options));
dashboard.poll();
