
"use strict";
// Names reach the page only through textContent, so none can become markup.
const models = [...document.querySelectorAll(".model")];
const parsed = new WeakMap();

function columnsOf(chart) {
  if (!parsed.has(chart)) {
    const names = JSON.parse(chart.closest(".model").dataset.tensors);
    const [tensors, figures] = JSON.parse(chart.dataset.columns);
    parsed.set(chart, tensors.map((index, at) => [names[index], figures[at]]));
  }
  return parsed.get(chart);
}

function readOut(svg, choose) {
  const chart = svg.closest(".layers"), cursor = svg.querySelector("rect"), columns = columnsOf(chart);
  const now = cursor.width.baseVal.value ? cursor.x.baseVal.value / 10 : -1;
  const at = Math.max(0, Math.min(columns.length - 1, choose(now, columns.length)));
  cursor.setAttribute("x", 10 * at - (columns.length < 100 ? 1 : 0));
  cursor.setAttribute("width", 10);
  chart.querySelector("p").textContent = `${columns[at][1]} in ${columns[at][0]}`;
}

for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, (event) => {
    const svg = event.target.closest?.(".columns svg");
    if (!svg) return;
    const box = svg.getBoundingClientRect();
    readOut(svg, (_, count) => Math.floor(((event.clientX - box.left) / box.width) * count));
  });
}

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && event.target.matches(".columns svg")) readOut(event.target, (now) => Math.round(now) + step);
});

// A chart's list of figures is made when it is first opened: there may be a thousand charts.
document.addEventListener("toggle", ({ target }) => {
  if (!target.matches(".layers details") || target.querySelector("ul")) return;
  const list = target.appendChild(document.createElement("ul"));
  for (const column of columnsOf(target.parentElement)) {
    const row = list.appendChild(document.createElement("li"));
    for (const text of column) row.appendChild(document.createElement("span")).textContent = text;
  }
}, true);

const search = document.querySelector("search");
if (search) {
  search.hidden = false;
  search.addEventListener("input", ({ target }) => {
    const words = target.value.toLowerCase().split(/\s+/);
    for (const model of models) {
      model.hidden = !words.every((word) => model.dataset.words.toLowerCase().includes(word));
    }
    const shown = models.filter((model) => !model.hidden);
    if (shown.length === 1) shown[0].open = true;
    search.querySelector("output").textContent = target.value ? `${shown.length} of ${models.length}` : "";
  });
}

function openLinked() {
  const model = models.find(({ id }) => `#${encodeURIComponent(id)}` === location.hash);
  if (model) model.open = true;
}
addEventListener("hashchange", openLinked);
openLinked();
