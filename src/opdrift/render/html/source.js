// The user's source, each line shaded by the worst of its operators.

const LINE_HEIGHT = 20;
// Of a long source only the excerpts in view are laid out, so a long run of lines is cut into several.
const LONGEST_EXCERPT = 100;

function lineView(line, indent) {
  const text = line.text.slice(indent) || (line.operators.length ? "(source text not in this bundle)" : "");
  const cells = [element("span", {}, `${line.number}`), element("code", {}, text)];
  const own = line.operators.length > 0;
  const worst = own || line.callees.length ? worstOf(own ? line.operators : line.callees) : null;
  const [finding] = line.findings;
  if (!worst && !finding) return element("div", { class: "line" }, ...cells);
  let [href, shade, mark] = [null, "blamed", `✗ finding ${line.findings.map(({ number }) => number).join(", ")}`];
  if (finding) {
    href = `#finding=${finding.number}&line=${finding.lines.indexOf(line)}`;
  } else {
    href = linkTo(worst);
    shade = own ? LEVELS[worst.level] : "calls";
    const within = worst.level > 0 && worst.level < UNSEEN;
    mark = (own ? "" : "↳ ") + (within ? `${worst.local.text}, ${worst.label}` : status(worst));
    const called = own && line.callees.find(({ level }) => level === BLAMED);
    if (called) mark += `  ↳ ${status(called)}`;
  }
  const title = (own ? line.operators : line.callees).slice(0, 12).map(({ id }) => id).join(", ");
  return element("a", { class: `line ${shade}`, href, title, tabindex: -1 }, ...cells, element("span", { class: "mark" }, mark));
}

function startSource() {
  const scroller = byId("source-lines");
  const views = new Map();
  scroller.classList.toggle("long", lines.length > 5 * LONGEST_EXCERPT);
  for (const [file, own] of Map.groupBy(lines, (line) => line.file)) {
    scroller.append(element("h3", { title: file }, file.split(/[/\\]/).slice(-2).join("/")));
    own.sort((a, b) => a.number - b.number);
    const indent = Math.min(...new Set(own.filter(({ text }) => text).map(({ text }) => text.search(/\S/))));
    let excerpt = null;
    own.forEach((line, position) => {
      const follows = line.number === own[position - 1]?.number + 1;
      if (!follows || excerpt.childElementCount === LONGEST_EXCERPT) {
        excerpt = scroller.appendChild(element("div", { class: follows ? "excerpt continued" : "excerpt" }));
      }
      views.set(line, excerpt.appendChild(lineView(line, Math.max(indent, 0))));
    });
  }
  for (const excerpt of scroller.querySelectorAll(".excerpt")) {
    excerpt.style.containIntrinsicHeight = `auto ${excerpt.childElementCount * LINE_HEIGHT}px`;
  }
  arrowKeys(scroller, "a");
  const first = scroller.querySelector("a.blamed") ?? scroller.querySelector("a");
  tabStop(scroller, first);
  if (first) reveal(scroller, first);
  listeners.push(() => {
    scroller.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const view = views.get(selection.line);
    if (!view) return;
    view.setAttribute("aria-current", true);
    tabStop(scroller, view);
    reveal(scroller, view);
  });
}
