"use strict";
// Names and model replies only ever become text nodes.
const PAGE_SIZE = 48;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [PHOTO, SCORES, INTENSITY] = data.views;
const samples = data.rows.map((row, index) => ({
  ...Object.fromEntries(data.columns.map((name, column) => [name, row[column]])),
  ...data.pictured[index],
}));
const state = { matching: [], shown: PAGE_SIZE, sample: null, view: INTENSITY, patch: [0, 0] };

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function bar(dimension, share, title = "") {
  const node = element("i", { title });
  node.style[dimension] = share ? `max(2px, ${100 * share}%)` : "0";
  return node;
}

const twoPlaces = (value) => (value === null ? "–" : value.toFixed(2));

function addHistogram(title, counts, low, high) {
  const most = Math.max(0, ...counts);
  if (!most) return;
  const edge = (bin) => twoPlaces(low + ((high - low) * bin) / counts.length);
  const bars = counts.map((count, bin) =>
    bar("height", count / most, `${edge(bin)} to ${edge(bin + 1)}: ${count.toLocaleString()}`));
  const ticks = [low, (low + high) / 2, high].map((tick) => element("span", {}, tick));
  byId("histograms").append(element("div", { className: "histogram" },
    element("h3", {}, title),
    element("div", { className: "bars" }, ...bars),
    element("div", { className: "axis" }, ...ticks)));
}

function binned(field, low, high, bins = 20) {
  const counts = Array(bins).fill(0);
  for (const { [field]: value } of samples) {
    if (value !== null) counts[Math.min(bins - 1, Math.floor(((value - low) / (high - low)) * bins))]++;
  }
  return counts;
}

const orders = {
  strongest: (a, b) => b.intensity - a.intensity,
  weakest: (a, b) => a.intensity - b.intensity,
  disagreeing: (a, b) => (a.agreement ?? 2) - (b.agreement ?? 2),
  name: ((collator) => (a, b) => collator.compare(a.id, b.id))(new Intl.Collator(undefined, { numeric: true })),
};
const filters = {
  all: () => true,
  flagged: (sample) => sample.flags.length > 0,
  boxless: (sample) => sample.box_count === 0,
  unreadable: (sample) => sample.box_status === "unreadable",
};
const searchable = (text) => text.normalize("NFC").toLowerCase();

function card(sample) {
  const figures = [`intensity ${twoPlaces(sample.intensity)}`];
  if (sample.agreement !== null) figures.push(`agreement ${twoPlaces(sample.agreement)}`);
  if (sample.box_status !== "not asked") figures.push(`boxes: ${sample.box_count || sample.box_status}`);
  const node = element("button", { className: "card", title: sample.id, disabled: !sample.images },
    element("b", {}, sample.id),
    element("small", {}, figures.join(" · ")),
    ...sample.flags.map((flag) => element("small", { className: "flag" }, flag)));
  if (sample.images) {
    const images = [PHOTO, INTENSITY].map(({ title }) => element("img", { src: sample.images[title], alt: title }));
    node.prepend(element("div", {}, ...images));
    node.onclick = () => openSample(sample);
  }
  return node;
}

function drawGallery() {
  byId("gallery").replaceChildren(...state.matching.slice(0, state.shown).map(card));
  byId("more").hidden = state.shown >= state.matching.length;
}

function applyControls() {
  const words = searchable(byId("search").value.trim());
  const found = samples.filter(filters[byId("filter").value]).filter(({ id }) => searchable(id).includes(words));
  state.matching = found.filter(({ images }) => images || !byId("pictured").checked).sort(orders[byId("sort").value]);
  const hidden = found.length - state.matching.length;
  byId("count").textContent = `${state.matching.length.toLocaleString()} of ${samples.length.toLocaleString()}` +
    (hidden ? `, and ${hidden.toLocaleString()} more without pictures` : "");
  state.shown = PAGE_SIZE;
  drawGallery();
}

function rectangle(x, y, width, height, attributes) {
  const node = document.createElementNS(byId("marks").namespaceURI, "rect");
  for (const [name, value] of Object.entries({ x, y, width, height, fill: "none", ...attributes })) {
    node.setAttribute(name, value);
  }
  return node;
}

function drawMarks() {
  const { sample, view, patch: [row, column] } = state;
  const opacity = byId("opacity").value / 100;
  const patchAt = (r, c, attributes) =>
    rectangle(c * sample.patch, r * sample.patch, sample.patch, sample.patch, attributes);
  const colour = (score) =>
    `rgb(${view.ramp[Math.round(((score - view.low) / (view.high - view.low)) * (view.ramp.length - 1))]})`;
  const patches = view !== SCORES ? [] : sample.scores.flatMap((scores, r) =>
    scores.map((score, c) => patchAt(r, c, { fill: colour(score), opacity, "shape-rendering": "crispEdges" })));
  const boxes = view !== SCORES && view !== INTENSITY ? [] : sample.boxes.map(([x1, y1, x2, y2]) =>
    rectangle(x1, y1, x2 - x1, y2 - y1, { class: "box", stroke: data.boxColour, "stroke-width": 2 }));
  byId("marks").replaceChildren(...patches, ...boxes, patchAt(row, column, { stroke: "#fff", "stroke-width": 1.5 }));
  byId("overlay").style.opacity = opacity;

  byId("patch-title").textContent =
    `Patch at row ${row}, column ${column}: score ${twoPlaces(sample.scores[row][column])}`;
  const probabilities = sample.probabilities?.[row][column] ?? [];
  byId("probabilities").replaceChildren(...probabilities.flatMap((share, label) =>
    [element("span", {}, data.labels[label]), bar("width", share), element("b", {}, `${(100 * share).toFixed(1)}%`)]));
}

function showView(wanted) {
  const { images } = state.sample;
  const available = data.views.filter((view) => view === SCORES || (view !== PHOTO && images[view.title]));
  const view = (state.view = available.includes(wanted) ? wanted : INTENSITY);
  byId("views").replaceChildren(...available.map((one) =>
    element("button", { ariaPressed: String(one === view), onclick: () => showView(one) }, one.title)));
  byId("overlay").hidden = view === SCORES;
  if (view !== SCORES) byId("overlay").src = images[view.title];
  byId("legend").hidden = !view.ramp;
  if (view.ramp) {
    byId("low").textContent = view.low;
    byId("high").textContent = view.high;
    byId("ramp").style.background = `linear-gradient(to right, ${view.ramp.map((rgb) => `rgb(${rgb})`)})`;
  }
  drawMarks();
}

function openSample(sample) {
  const [width, height] = sample.source_size;
  const scores = sample.scores.flat();
  const highest = scores.indexOf(Math.max(...scores));
  const columns = sample.scores[0].length;
  Object.assign(state, { sample, patch: [Math.floor(highest / columns), highest % columns] });
  byId("title").textContent = sample.id;
  byId("photo").src = sample.images[PHOTO.title];
  byId("marks").setAttribute("viewBox", `0 0 ${width} ${height}`);
  Object.assign(byId("stage").style, { aspectRatio: `${width} / ${height}`, maxWidth: `${(64 * width) / height}vh` });
  const facts = [
    ["Source size", `${width}×${height}`],
    ["Mean intensity", twoPlaces(sample.intensity)],
    ["Agreement", twoPlaces(sample.agreement)],
    ["Boxes", sample.box_count || sample.box_status],
    ...sample.flags.map((flag) => ["Flag", flag]),
  ];
  byId("facts").replaceChildren(...facts.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  byId("reply").textContent = sample.box_reply ?? "This scorer gives no boxes.";
  showView(state.view);
  if (!byId("viewer").open) byId("viewer").showModal();
}

function step(direction) {
  const pictured = state.matching.filter(({ images }) => images);
  openSample(pictured.at((pictured.indexOf(state.sample) + direction) % pictured.length));
}

byId("stage").onpointermove = ({ clientX, clientY }) => {
  const { left, top, width, height } = byId("stage").getBoundingClientRect();
  const { source_size: size, patch, scores } = state.sample;
  const index = (share, side, count) => Math.max(0, Math.min(count - 1, Math.floor((share * side) / patch)));
  state.patch = [
    index((clientY - top) / height, size[1], scores.length),
    index((clientX - left) / width, size[0], scores[0].length),
  ];
  drawMarks();
};
document.onkeydown = ({ key, target }) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (direction && byId("viewer").open && target !== byId("opacity")) step(direction);
};
byId("viewer").onclose = () => byId("gallery").children[state.matching.indexOf(state.sample)]?.focus();
byId("opacity").oninput = drawMarks;
byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("close").onclick = () => byId("viewer").close();
byId("more").onclick = () => {
  state.shown += PAGE_SIZE;
  drawGallery();
};
for (const id of ["search", "sort", "filter", "pictured"]) byId(id).oninput = applyControls;
byId("pictured-label").hidden = samples.every(({ images }) => images);

addHistogram("Patch scores", data.scoreCounts, 1, 5);
addHistogram("Mean intensity of each sample", binned("intensity", 0, 1), 0, 1);
addHistogram("Agreement within each pair", binned("agreement", -1, 1), -1, 1);
applyControls();
