// Starts the views that this report has. The charts come last, so that the rest can be used meanwhile.

startSelection();
if (byId("source")) startSource();
if (byId("operators")) startOperators();
const drawings = [
  byId("fix")?.matches("section") && startFix(),
  byId("scales") && startQuantization(),
  byId("along") && window.Bokeh && startAlong(),
  byId("tensors") && startTensors(),
].filter(Boolean);
const telling = document.querySelector("#log mark");
if (telling) telling.parentElement.scrollTop = telling.offsetTop - 60;

async function redraw() {
  for (const draw of drawings) await draw();
}

// A viewer that shows the page in a sandbox has no storage.
function remembered(theme) {
  try {
    if (theme) localStorage.setItem("opdrift-theme", theme);
    return localStorage.getItem("opdrift-theme");
  } catch {
    return theme;
  }
}

const dark = matchMedia("(prefers-color-scheme: dark)");
const { dataset: root } = document.documentElement;
if (remembered()) root.theme = remembered();
dark.addEventListener("change", redraw);
byId("theme").addEventListener("click", () => {
  root.theme = remembered((root.theme ? root.theme === "dark" : dark.matches) ? "light" : "dark");
  redraw();
});

const opened = location.hash;
let moved = false;
for (const kind of ["wheel", "keydown", "pointerdown"]) addEventListener(kind, () => (moved = true), { once: true });
readAddress();
painted().then(redraw).then(() => {
  // The charts have taken their room, and pushed a linked view away.
  if (location.hash === opened && !moved) byId(selection.view ?? opened.slice(1))?.scrollIntoView();
});
