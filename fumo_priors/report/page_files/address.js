// The address holds the view. Every control changes the address, and the page is drawn from it.
const DEFAULTS = { search: "", sort: "strongest", filter: "all", sample: "", view: SCORES.title, patch: "" };
let isGoingBack = false; // The browser takes its time, and meanwhile the address is about to be left.

function readAddress() {
  const address = { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  for (const id of ["sort", "filter"]) {
    if (![...byId(id).options].some(({ value }) => value === address[id])) address[id] = DEFAULTS[id];
  }
  return address;
}

function hashWith(changes) {
  const entries = Object.entries({ ...readAddress(), ...changes });
  return `#${new URLSearchParams(entries.filter(([name, value]) => value !== DEFAULTS[name]))}`;
}

function draw() {
  const address = readAddress();
  for (const id of ["search", "sort", "filter"]) byId(id).value = address[id];
  drawGallery(address);
  drawViewer(address);
}

function go(changes) {
  if (isGoingBack) return;
  history.replaceState(history.state, "", hashWith(changes));
  draw();
}

// Only opening the viewer makes a step in the history, so that Back closes it.
function link(sample, properties, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState({ fromGallery: true }, "", hashWith({ sample, patch: "" }));
    draw();
  };
  return element("a", { href: hashWith({ sample, patch: "" }), onclick, ...properties }, ...children);
}

function closeViewer() {
  if (!history.state?.fromGallery) return go({ sample: "", patch: "" });
  if (!isGoingBack) history.back();
  isGoingBack = true;
}

for (const id of ["search", "sort", "filter"]) byId(id).oninput = () => go({ [id]: byId(id).value });
onpopstate = onpageshow = () => {
  isGoingBack = false;
  draw();
};
draw();
