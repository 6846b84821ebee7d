// Polls /status, asks for the API key when that is refused, and shows when the server is down.

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
const KEY_ITEM = "kvrelay-api-key";
const CONNECTIONS = { live: "Live", unready: "Not serving", down: "Offline", locked: "Locked" };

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
  setText(byId("headline"), verdict.headline);
  setText(byId("evidence"), verdict.evidence);
  setProse(byId("advice"), verdict.advice);
  syncChildren(byId("suggestions"), report.suggestions, (text) => text, () => element("p", ""), setProse);
  setText(byId("open"), figure(report.requests_open));
  setText(byId("request-rate"), figure(report.requests_per_s));
  setText(byId("output-rate"), figure(report.output_tokens_per_s));
  setText(byId("cached"), percent(report.cached_share));
}

function showConnection(state) {
  document.body.dataset.connection = state;
  setText(byId("connection"), CONNECTIONS[state]);
  byId("unlock").hidden = state !== "locked";
  byId("outage").hidden = state !== "down";
}

class Dashboard {
  key = withStorage((storage) => storage.getItem(KEY_ITEM));
  report = null;
  updatedAt = null;

  call(path, options) {
    const headers = { ...options.headers };
    // A header holds bytes, and the server compares those of the key's UTF-8.
    if (this.key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`;
    return fetch(path, { ...options, headers });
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

  /** One request at a time, and none while the tab is hidden or the key is wanted. */
  async poll() {
    const locked = !document.hidden && (await this.refresh()) === "locked";
    if (!locked) setTimeout(() => this.poll(), POLL_MS);
  }

  async refresh() {
    try {
      const response = await this.call("status?history=true", { signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (response.status === 401) return this.lock();
      if (!response.ok) throw new Error(`It answered ${response.status}.`);
      this.report = await response.json();
    } catch (error) {
      const cause = error.name === "Error" ? `${error.message} ` : "";
      const stale = this.report ? `The figures below are from ${this.updatedAt.toLocaleTimeString()}. ` : "";
      setText(byId("outage-detail"), `${cause}${stale}This page keeps trying.`);
      showConnection("down");
      return "down";
    }
    this.updatedAt = new Date();
    showConnection(this.report.healthy ? "live" : "unready");
    this.draw();
    return "live";
  }

  lock() {
    setText(byId("key-error"), this.key ? "The server refused that key." : "");
    withStorage((storage) => storage.removeItem(KEY_ITEM));
    this.key = this.report = null;
    this.draw();
    showConnection("locked");
    byId("key").focus();
    return "locked";
  }

  unlock(key) {
    this.key = key;
    withStorage((storage) => storage.setItem(KEY_ITEM, key));
    byId("key").value = "";
    byId("unlock").hidden = true;
    this.poll();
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
