// Makes elements and formats figures. The scripts are joined into one module, this one first.

const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Fills a description list from pairs of a name and a value. */
function setFigures(list, pairs) {
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  list.replaceChildren(...pairs.map(pair));
}

/** Leaves equal text alone, so that a selection survives and a screen reader keeps quiet. */
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Keeps one child for each item, so that transitions and animations run on across updates. */
function syncChildren(parent, items, keyOf, make, update) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, index) => {
    const key = keyOf(item);
    const child = old.get(key) ?? make(item);
    old.delete(key);
    child.dataset.key = key;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
  for (const child of old.values()) child.remove();
}

function figure(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

function scaled(value, unit) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(value) / 3)));
  return `${figure(value / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

function duration(ms) {
  if (ms === null) return "–";
  return ms < 1000 ? `${figure(ms)} ms` : `${figure(ms / 1000)} s`;
}

function ratio(value) {
  return value === null ? "–" : value.toFixed(2);
}

function percent(fraction) {
  return fraction === null ? "–" : `${Math.round(100 * fraction)}%`;
}
