// The cards of the samples that match the controls.
const PAGE_SIZE = 48;
const gallery = { matching: [], shown: PAGE_SIZE, drawnFor: null };
const orders = {
  strongest: (a, b) => (b.intensity ?? -1) - (a.intensity ?? -1),
  weakest: (a, b) => (a.intensity ?? 2) - (b.intensity ?? 2),
  disagreeing: (a, b) => (a.agreement ?? 2) - (b.agreement ?? 2),
  name: ((collator) => (a, b) => collator.compare(a.id, b.id))(new Intl.Collator(undefined, { numeric: true })),
};
const filters = {
  all: () => true,
  flagged: (sample) => sample.flags.length > 0,
  unfinished: (sample) => sample.unfinished,
  pictured: (sample) => sample.images,
  boxless: (sample) => sample.box_count === 0,
  unreadable: (sample) => sample.box_status === "unreadable",
};
const searchable = (text) => text.normalize("NFC").toLowerCase();

function figuresOf(sample) {
  const figures = [`intensity ${twoPlaces(sample.intensity)}`];
  if (sample.agreement !== null) figures.push(`agreement ${twoPlaces(sample.agreement)}`);
  if (sample.has_reflection === false) figures.push("no reflection");
  if (sample.box_status !== "not asked") figures.push(`boxes: ${sample.box_count || sample.box_status}`);
  return figures.join(" · ");
}

function card(sample) {
  const folders = sample.id.split("/");
  const name = folders.pop();
  const place = [sample.source, folders.length > 2 ? `…/${folders.slice(-2).join("/")}` : folders.join("/")];
  const thumbnail = ({ title }) => element("img", { src: sample.images[title], alt: "" });
  return link(sample.id, { className: "card", title: sample.id },
    ...(sample.images ? [element("div", {}, ...[PHOTO, INTENSITY].map(thumbnail))] : []),
    element("b", {}, name),
    element("small", {}, place.filter(Boolean).join(" › ")),
    ...(sample.unfinished ? [] : [element("small", {}, figuresOf(sample))]),
    ...(sample.unfinished ? [whyUnfinished(sample)] : sample.flags).map((why) => element("small", { className: "flag" }, why)));
}

function drawCards() {
  byId("gallery").replaceChildren(...gallery.matching.slice(0, gallery.shown).map(card));
  byId("more").hidden = gallery.shown >= gallery.matching.length;
}

function drawGallery({ search, sort, filter }) {
  const wanted = JSON.stringify([search, sort, filter]);
  if (wanted === gallery.drawnFor) return;
  const words = searchable(search.trim());
  const found = samples.filter(filters[filter]).filter(({ id, source }) => searchable(`${source}/${id}`).includes(words));
  Object.assign(gallery, { matching: found.sort(orders[sort]), shown: PAGE_SIZE, drawnFor: wanted });
  byId("count").textContent = `${found.length.toLocaleString()} of ${samples.length.toLocaleString()}`;
  drawCards();
}

byId("more").onclick = () => {
  gallery.shown += PAGE_SIZE;
  drawCards();
  byId("gallery").children[gallery.shown - PAGE_SIZE].focus();
};
