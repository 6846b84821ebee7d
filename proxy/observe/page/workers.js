// Draws the workers, their queues and pools, and the KV that flows between them.

const ROLES = ["prefill", "decode", "colocated"];

function makeCard() {
  const spans = ["name", "place", "state", "queue"].map((name) => element("span", name));
  const bars = ["in-use", "reserved", "cached"].map((name) => element("div", name));
  return element(
    "article", "card",
    element("div", "top", ...spans), element("div", "pool", ...bars), element("dl", "rates"),
    element("div", "steps"), element("div", "drafts"),
  );
}

function updateCard(card, worker) {
  const part = (name) => card.querySelector(`.${name}`);
  card.className = `card ${worker.role}`;
  card.dataset.state = worker.state;
  setText(part("name"), worker.id);
  const place = `${worker.devices.join("+")} on ${worker.host}`;
  setText(part("place"), place);
  part("place").title = `${place}, ${worker.kernels} kernels`;
  setText(part("state"), worker.state);
  const strong = (value) => element("b", "", figure(value));
  part("queue").replaceChildren(
    strong(worker.running), " running, ", strong(worker.waiting - worker.receiving), " waiting",
    ...(worker.receiving ? [", ", strong(worker.receiving), " reserved"] : []),
  );

  const blocks = {
    "in-use": worker.blocks_held - worker.blocks_reserved,
    reserved: worker.blocks_reserved,
    cached: worker.blocks_cached,
  };
  for (const [name, count] of Object.entries(blocks)) {
    part(name).style.width = `${(100 * count) / worker.blocks_total}%`;
  }
  part("pool").title =
    `${blocks["in-use"]} blocks in use, ${blocks.reserved} reserved and ${blocks.cached} cached, ` +
    `of ${worker.blocks_total}`;

  const rates = [
    ["KV held", percent(worker.blocks_held / worker.blocks_total)],
    ["KV cached", percent(worker.blocks_cached / worker.blocks_total)],
    ["Busy", percent(worker.busy)],
    ["Tokens/s", figure(worker.prefill_tokens_per_s + worker.decode_tokens_per_s)],
    ["Compute", scaled(worker.flops_per_s, "FLOP/s")],
    ["Memory traffic", scaled(worker.memory_bytes_per_s, "B/s")],
  ];
  if (worker.bounded_kind) {
    const name = worker.bounded_kind === "states" ? "States" : "Windows";
    const share = (count) => percent(count / worker.bounded_blocks_total);
    rates.splice(2, 0, [`${name} held`, share(worker.bounded_blocks_held)],
      [`${name} cached`, share(worker.bounded_blocks_cached)]);
  }
  if (worker.preemptions) rates.push(["Preempted", figure(worker.preemptions)]);
  setFigures(part("rates"), rates);
  setText(part("steps"), describeSteps(worker));
  part("steps").classList.toggle("error", worker.misses_target);
  setText(part("drafts"), worker.speculation ? describeDrafts(worker.speculation) : "");
}

/** How a worker drafts, and what that gained it. */
function describeDrafts({ method, drafter, acceptance, ...own }) {
  const parts = [`${`${method} ${drafter}`.trim()}, up to ${own.max_drafts}`];
  if (own.tokens_per_step !== null) parts.push(`${ratio(own.tokens_per_step)} tokens/step`);
  parts.push(acceptance === null ? "no drafts" : `${percent(acceptance)} accepted`);
  if (drafter) parts.push(`drafter ${percent(own.drafter_busy)} busy`);
  return parts.join(" · ");
}

/** A worker's step-time model and gap target. */
function describeSteps(worker) {
  const parts = [];
  if (worker.lone_step_ms) {
    const perToken = worker.prompt_token_ms ? ` + ${worker.prompt_token_ms} ms/token` : "";
    parts.push(`step ${worker.lone_step_ms} ms${perToken}`);
  }
  if (worker.target_gap_ms) {
    parts.push(`gap target ${worker.target_gap_ms} ms${worker.misses_target ? ", not met" : ""}`);
  }
  if (worker.lends_cores) parts.push("shared cores");
  return parts.join(" · ");
}

function drawProxy({ proxy, ...report }) {
  setText(
    byId("proxy"),
    `The proxy is ${percent(proxy.busy)} busy and runs ${duration(proxy.lag_ms)} late. ` +
      `Its host uses ${figure(proxy.host_cores_used)} of ${proxy.host_cores} cores.`,
  );
  byId("auto").hidden = report.disaggregate !== "auto";
  setText(
    byId("auto"),
    `Auto: ${figure(report.prefilled_on_decode)} prefilled on decode, ` +
      `${figure(report.kept_on_prefill)} kept on prefill.`,
  );
}

function drawLinks(links) {
  const canvas = byId("links");
  const { top, width } = canvas.getBoundingClientRect();
  const middles = new Map();
  for (const card of byId("relay").querySelectorAll(".card")) {
    const box = card.getBoundingClientRect();
    middles.set(card.dataset.key, box.top + box.height / 2 - top);
  }
  const most = Math.max(1, ...links.map((link) => link.kv_bytes_per_s));
  const widest = links.length > 16 ? 1.2 : 3;
  const update = (path, link) => {
    const [from, to] = [middles.get(link.sender), middles.get(link.receiver)];
    path.setAttribute("d", `M0,${from}C${width / 2},${from} ${width / 2},${to} ${width},${to}`);
    path.setAttribute("class", !link.up ? "opening" : link.kv_bytes_per_s ? "flowing" : "");
    path.setAttribute("stroke-width", 1 + (widest * link.kv_bytes_per_s) / most);
  };
  const keyOf = (link) => `${link.sender} ${link.receiver}`;
  syncChildren(canvas, links, keyOf, () => shape("path", {}), update);

  const total = links.reduce((sum, link) => sum + link.kv_bytes_per_s, 0);
  const transports = new Set(links.filter((link) => link.up).map((link) => link.transport));
  const flow = `KV ${scaled(total, "B/s")}, ${[...transports].join(" + ")}`;
  setText(byId("flow"), transports.size ? flow : "No link is up");
}

/** A role's workers, and then a placeholder for those that have not joined yet. */
function drawRole(role, { workers, workers_coming: coming, starting }) {
  const items = workers.filter((worker) => worker.role === role);
  if (coming[role]) {
    const noun = starting ? "worker" : "replacement";
    items.push({ note: coming[role] > 1 ? `${coming[role]} ${noun}s are starting` : `A ${noun} is starting` });
  }
  syncChildren(
    byId(role), items, (item) => (item.note ? "" : item.id),
    (item) => (item.note ? element("p", "coming") : makeCard()),
    (child, item) => (item.note ? setText(child, item.note) : updateCard(child, item)),
  );
  return items.length > 0;
}

function drawWorkers(report) {
  const { workers, links } = report;
  const [prefill, decode, colocated] = ROLES.map((role) => drawRole(role, report));
  byId("no-workers").hidden = prefill || decode || colocated;
  byId("relay").hidden = !prefill && !decode;
  byId("alone").hidden = !colocated;
  const notices = [...new Set(workers.flatMap((worker) => worker.notices))];
  syncChildren(byId("notices"), notices, (text) => text, () => element("li", ""), setText);
  drawLinks(links);
}
