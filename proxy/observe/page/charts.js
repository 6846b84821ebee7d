// Draws a latency's last two minutes.

const SPAN_S = 120;
const JOINED_S = 5; // points further apart had no traffic between them, and get no line
const MARGIN = { left: 48, right: 4, top: 6, bottom: 20 };

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function drawLatency(name, report) {
  const panel = byId(name);
  for (const quantile of ["p50", "p99"]) {
    setText(panel.querySelector(`.key.${quantile} b`), duration(report[name][`${quantile}_ms`]));
  }
  const chart = panel.querySelector(".chart");
  const { width, height } = chart.getBoundingClientRect();
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const [top, bottom] = [MARGIN.top, height - MARGIN.bottom];
  const samples = report.history.filter((sample) => sample[name].count && sample.age_s <= SPAN_S);
  const maxMs = roundUp(Math.max(1, ...samples.map((sample) => sample[name].p99_ms)));
  const x = (ageS) => right - ((right - left) * ageS) / SPAN_S;
  const y = (ms) => bottom - ((bottom - top) * ms) / maxMs;
  const label = (text, atX, atY, anchor) =>
    shape("text", { x: atX, y: atY, "text-anchor": anchor }, text);

  const parts = [
    label("2 min ago", left, height - 3, "start"),
    label("1 min ago", x(60), height - 3, "middle"),
    label("now", right, height - 3, "end"),
  ];
  for (const ms of samples.length ? [0, maxMs / 2, maxMs] : [0]) {
    parts.push(shape("line", { x1: left, x2: right, y1: y(ms), y2: y(ms) }));
    parts.push(label(ms ? duration(ms) : "0", left - 6, y(ms) + 4, "end"));
  }
  if (!samples.length) parts.push(label("Nothing in the last two minutes", x(60), bottom / 2, "middle"));
  for (const quantile of samples.length ? ["p99", "p50"] : []) {
    const points = samples.map((sample) => `${x(sample.age_s)},${y(sample[name][`${quantile}_ms`])}`);
    const joined = (index) => index && samples[index - 1].age_s - samples[index].age_s <= JOINED_S;
    const line = points.map((point, index) => (joined(index) ? "L" : "M") + point).join("");
    const dots = points.map((point) => `M${point}h0`).join("");
    parts.push(shape("path", { class: quantile, d: line, "stroke-width": 1.5 }));
    parts.push(shape("path", { class: quantile, d: dots, "stroke-width": 3.5 }));
  }
  chart.replaceChildren(...parts);
}
