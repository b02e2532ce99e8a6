// One sample from close by.
const viewer = { sample: null, view: INTENSITY, patch: [0, 0] };
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);
const within = (index, count) => Math.max(0, Math.min(count - 1, Math.floor(index) || 0));

function rectangle(x, y, width, height, attributes) {
  const node = document.createElementNS(byId("marks").namespaceURI, "rect");
  for (const [name, value] of Object.entries({ x, y, width, height, fill: "none", ...attributes })) {
    node.setAttribute(name, value);
  }
  return node;
}

function legend({ ramp, low, high }) {
  if (!ramp) return [];
  const colours = element("i", { className: "ramp" });
  colours.style.background = `linear-gradient(to right, ${ramp.map((rgb) => `rgb(${rgb})`)})`;
  return [element("span", {}, low), colours, element("span", {}, high)];
}

function drawMarks() {
  const { sample, view, patch: [row, column] } = viewer;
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

function drawPictures(sample, { view: title, patch }) {
  const { images, scores, source_size: [width, height] } = sample;
  const available = data.views.filter((view) => view === SCORES || (view !== PHOTO && images[view.title]));
  const view = available.find((one) => one.title === title) ?? SCORES;
  const highest = scores.flat().reduce((best, score, index, all) => (score > all[best] ? index : best), 0);
  const columns = scores[0].length;
  const [row, column] = patch ? patch.split("-").map(Number) : [highest / columns, highest % columns];
  if (sample !== viewer.sample) {
    byId("views").replaceChildren(...available.map(({ title }) =>
      element("button", { onclick: () => go({ view: title }) }, title)));
    byId("beside").replaceChildren(...[INTENSITY, TRUTH, ERROR].filter(({ title }) => images[title]).map((one) =>
      element("figure", {},
        element("div", { className: "picture" }, element("img", { src: images[one.title], alt: one.title })),
        element("figcaption", {}, element("b", {}, one.title), element("span", {}, ...legend(one))))));
    byId("scales").hidden = !images[TRUTH.title];
    byId("photo").src = images[PHOTO.title];
    byId("marks").setAttribute("viewBox", `0 0 ${width} ${height}`);
    byId("pictures").style.setProperty("--aspect", width / height);
    if (byId("reply")) byId("reply").textContent = sample.box_reply;
  }
  Object.assign(viewer, { sample, view, patch: [within(row, scores.length), within(column, columns)] });
  for (const button of byId("views").children) button.ariaPressed = String(button.textContent === view.title);
  byId("overlay").hidden = view === SCORES;
  if (view !== SCORES) byId("overlay").src = images[view.title];
  byId("legend").replaceChildren(...legend(view));
  drawMarks();
}

function factsOf(sample) {
  if (sample.unfinished) return [["Source", sample.source], ["State", whyUnfinished(sample)]];
  const undefinedWhy = { null: "no target", false: "no reflection" }[sample.has_reflection] ?? "nothing varies";
  return [
    ["Source", sample.source],
    ["Size", sample.source_size.join("×")],
    ["Mean intensity", twoPlaces(sample.intensity)],
    ["Agreement", sample.agreement === null ? `undefined: ${undefinedWhy}` : twoPlaces(sample.agreement)],
    ...(sample.box_status === "not asked" ? [] : [["Boxes", sample.box_count || sample.box_status]]),
    ...Object.entries(sample.extra ?? {}).map(([name, { low, high }]) =>
      [name, `${low.toLocaleString()} to ${high.toLocaleString()}`]),
    ...sample.flags.map((flag) => ["Flag", flag]),
  ];
}

function drawViewer(address) {
  const sample = sampleOf.get(address.sample);
  if (!sample) {
    if (!byId("viewer").open) return;
    byId("viewer").close();
    byId("gallery").children[gallery.matching.indexOf(viewer.sample)]?.focus();
    return;
  }
  const place = gallery.matching.indexOf(sample);
  byId("title").textContent = sample.id;
  byId("position").textContent = place < 0 ? "" : `${(place + 1).toLocaleString()} of ${gallery.matching.length.toLocaleString()}`;
  byId("facts").replaceChildren(...factsOf(sample).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  byId("pictures").hidden = byId("patch").hidden = !sample.images;
  byId("undrawn").hidden = Boolean(sample.images || sample.unfinished);
  const names = [data.store, sample.id];
  const guard = names.some((name) => name.startsWith("-")) ? ["--"] : [];
  byId("command").textContent = ["fumo", "inspect", "--html", "sample.html", ...guard, ...names].map(shellWord).join(" ");
  if (sample.images) drawPictures(sample, address);
  viewer.sample = sample;
  if (!byId("viewer").open) byId("viewer").showModal();
}

function step(direction) {
  const { matching } = gallery;
  if (matching.length) go({ sample: matching.at((matching.indexOf(viewer.sample) + direction) % matching.length).id, patch: "" });
}

function choosePatch(row, column) {
  const { scores } = viewer.sample;
  go({ patch: `${within(row, scores.length)}-${within(column, scores[0].length)}` });
}

byId("stage").onclick = ({ clientX, clientY }) => {
  const { left, top, width, height } = byId("stage").getBoundingClientRect();
  const { source_size: size, patch } = viewer.sample;
  choosePatch((((clientY - top) / height) * size[1]) / patch, (((clientX - left) / width) * size[0]) / patch);
};
// The picture and the slider keep the arrow keys only if the keyboard has led to them.
for (const id of ["stage", "opacity"]) {
  byId(id).addEventListener("click", () => byId("title").focus({ preventScroll: true }));
}
document.onkeydown = (event) => {
  if (event.key === "Escape" && byId("viewer").open) {
    event.preventDefault(); // The browser would close it before the address has changed.
    return closeViewer();
  }
  const [down, across] = ARROWS[event.key] ?? [];
  const isOurs = down !== undefined && byId("viewer").open && !(event.altKey || event.metaKey || event.ctrlKey);
  if (!isOurs || event.target === byId("opacity")) return;
  if (viewer.sample.images && (event.shiftKey || event.target === byId("stage"))) {
    event.preventDefault();
    choosePatch(viewer.patch[0] + down, viewer.patch[1] + across);
  } else if (across) step(across);
};
byId("viewer").onclick = ({ target }) => target === byId("viewer") && closeViewer();
byId("viewer").onclose = () => !byId("viewer").open && readAddress().sample && closeViewer(); // By a phone's gesture.
byId("close").onclick = () => closeViewer();
byId("opacity").oninput = drawMarks;
byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
