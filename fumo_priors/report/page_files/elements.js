// The samples, and ways to make elements. Names and model replies only ever become text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [PHOTO, SCORES, INTENSITY, TRUTH, ERROR] = data.views;
const samples = [
  ...data.rows.map((row, index) => ({
    ...Object.fromEntries(data.columns.map((name, column) => [name, row[column]])),
    ...data.pictured[index],
  })),
  ...data.unfinished.map((one) => ({ ...one, intensity: null, agreement: null, flags: [], unfinished: true })),
];
const sampleOf = new Map(samples.map((sample) => [sample.id, sample]));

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

const whyUnfinished = ({ cause }) => (cause ? `failed: ${cause}` : "pending: its maps have not been made yet");

for (const button of document.querySelectorAll(".copy")) {
  button.onclick = () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    document.execCommand("copy"); // Unlike the clipboard API, it needs no permission in a page from disk.
  };
}
