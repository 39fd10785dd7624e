// Starts the views that this report has. The charts come last, so that the rest can be used meanwhile.

startSelection();
if (byId("source")) startSource();
if (byId("operators")) startTable();
const drawings = [byId("along") && window.Bokeh && startAlong(), byId("tensors") && startTensors()].filter(Boolean);

async function redraw() {
  for (const draw of drawings) await draw();
}

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.addEventListener("change", redraw);
byId("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  dataset.theme = (dataset.theme ? dataset.theme === "dark" : dark.matches) ? "light" : "dark";
  redraw();
});

const opened = location.hash;
let moved = false;
for (const kind of ["wheel", "keydown", "pointerdown"]) addEventListener(kind, () => (moved = true), { once: true });
readAddress();
painted().then(redraw).then(() => {
  // The charts have taken their room, and pushed a linked view away.
  if (location.hash === opened && !moved) byId(new URLSearchParams(opened.slice(1)).get("view"))?.scrollIntoView();
});
