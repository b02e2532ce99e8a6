// The histograms and the findings.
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

function listCases(finding) {
  const list = finding.querySelector("ul");
  if (list.children.length) return;
  for (const [id, why] of data.findings[finding.dataset.kind]) {
    list.append(element("li", {}, ...(id ? [link(id, {}, id), ": "] : []), why));
  }
}

function findingsAsCsv() {
  // A spreadsheet would run a cell that begins like a formula.
  const cell = (text) => `"${text.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  const rows = Object.entries(data.findings).flatMap(([kind, cases]) => cases.map(([id, why]) => [id, kind, why]));
  return "\ufeff" + [["id", "flag", "why"], ...rows].map((row) => `${row.map(cell)}\r\n`).join("");
}

for (const finding of document.querySelectorAll(".finding")) finding.ontoggle = () => listCases(finding);
if (byId("download")) byId("download").href = URL.createObjectURL(new Blob([findingsAsCsv()], { type: "text/csv" }));
addHistogram("Patch scores, from 1 (no reflection) to 5", data.scoreCounts, 1, 5);
addHistogram("Mean intensity of each sample", binned("intensity", 0, 1), 0, 1);
addHistogram("Agreement within each pair", binned("agreement", -1, 1), -1, 1);
