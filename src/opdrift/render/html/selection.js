// What is selected lives in the address, as #op=ID, #finding=N or #scale=N, so that every selection has a link.

const selection = { operator: null, finding: null, line: null, scale: null, view: null, card: null };
const listeners = [];
let clickedLink = null;

const viewed = (view) => (view ? `&view=${view}` : "");
const linkTo = (operator, view) => `#op=${encodeURIComponent(operator.id)}${viewed(view)}`;
const linkToScale = (scale, view) => `#scale=${scale.index}${viewed(view)}`;
const select = (operator) => location.replace(linkTo(operator));
const selectScale = (scale) => location.replace(linkToScale(scale));

// The present selection, in another view.
function linkInto(view) {
  const kept = location.hash.slice(1).split("&").filter((part) => /^(op|finding|line|scale)=./.test(part));
  return `#${[...kept, `view=${view}`].join("&")}`;
}

// A finding's tensors are those of its first place alone.
const plotsOf = (finding, operator) => finding?.plots && (!operator || finding.operators.slice(0, finding.own).includes(operator));

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  const picked = scales[address.get("scale")?.match(/^\d+$/)];
  const named = picked?.operator ?? operatorsById.get(address.get("op"));
  const blaming = named?.findings.map((number) => findings[number - 1]);
  const finding = blaming ? (blaming.find((one) => plotsOf(one, named)) ?? blaming[0]) : findings[address.get("finding") - 1];
  const line = (picked ?? named) ? (picked ?? named).line : finding?.lines[Number(address.get("line"))];
  const operator = named ?? finding?.operators.find((blamed) => blamed.line === line) ?? finding?.operators[0];
  const scale = picked ?? operator?.scales.toSorted((a, b) => a.sqnr - b.sqnr)[0];
  // Only a finding that was selected itself, and not through one of its operators, is looked for at its card.
  const card = finding && !named ? byId(`finding-${finding.number}`) : null;
  // A click on the card or on a line of the source leaves the page where it is.
  const clicked = [card, byId("source")].some((place) => place?.contains(clickedLink));
  clickedLink = null;
  Object.assign(selection, { operator, finding, line, scale, card, view: address.get("view") ?? (clicked ? null : card?.id) });
  for (const listener of listeners) listener();
  const view = byId(selection.view);
  if (view) {
    view.scrollIntoView();
    // The arrow keys should work at once.
    const keys = view.querySelector('.chart[tabindex="0"]') ?? view.querySelector('.scroller [tabindex="0"]');
    (keys ?? view).focus({ preventScroll: true });
  }
}

// Where a copied link opens.
function viewToShare() {
  if (selection.view) return selection.view;
  if (selection.card) return selection.card.id;
  if (location.hash.includes("scale=")) return "quantization";
  if (!selection.operator) return "findings";
  return byId("along")?.contains(document.activeElement) ? "along" : "operators";
}

function showSelected() {
  const { operator, finding, scale, line } = selection;
  for (const card of document.querySelectorAll(".finding")) {
    card.setAttribute("aria-current", card.id === `finding-${finding?.number}`);
  }
  for (const anchor of document.querySelectorAll("[data-view]")) {
    anchor.href = linkInto((anchor.dataset.view ||= anchor.hash.slice(1)));
  }
  byId("selected").hidden = !operator && !scale && !finding;
  if (byId("selected").hidden) return;
  const { local, cumulative, id, op = "", module = "" } = operator ?? scale ?? { id: `Finding ${finding.number}`, op: `${finding.stage} stage, at no operator` };
  const span = (text) => text && element("span", {}, text);
  const link = (view, text) => byId(view) && element("a", { href: linkInto(view) }, text);
  const copier = link(viewToShare(), "Copy link");
  copier?.addEventListener("click", (event) => (event.preventDefault(), event.stopPropagation(), copy(copier.href, copier)));
  byId("selected").replaceChildren(
    element(
      "p",
      { class: "links" },
      element("b", {}, id),
      span(op + (module && ` in ${module}`)),
      operator && element("b", { class: operator.level === BLAMED ? "bad" : "" }, status(operator)),
      span(local && `local ${local.text}${local.allowed && ` (${local.allowed} allowed)`}`),
      span(operator?.segment > 1 && `measured on a segment of ${operator.segment}`),
      span(cumulative && `cumulative ${cumulative.text}`),
      span(scale && `quantizing only its ${scale.kind} leaves the output ${scale.cost}`),
    ),
    element(
      "p",
      { class: "links" },
      line && link("source", line.place),
      operator && link("operators", "Table"),
      local && link("along", "Chart"),
      scale && link("quantization", "Quantization"),
      finding && link(`finding-${finding.number}`, `Finding ${finding.number}`),
      plotsOf(finding, operator) && link("tensors", "Plots"),
      copier,
      span(operator && operator.runsOn + (operator.became && `, as ${operator.became}`)),
      span(operator?.cpuReason),
      element("a", { href: "#op=", style: "margin-left: auto" }, "Close (Esc)"),
    ),
  );
}

function startSelection() {
  listeners.push(showSelected);
  addEventListener("hashchange", readAddress);
  addEventListener("click", ({ target }) => {
    clickedLink = target.closest?.("a") ?? null;
    // A link to the present address fires no event, but should still lead to its view.
    if (clickedLink?.hash === location.hash) readAddress();
  });
  addEventListener("keydown", ({ key, target }) => key === "Escape" && !target.value && location.replace("#op="));
  for (const anchor of document.querySelectorAll("[data-module]")) {
    const own = operators.filter(({ module }) => inModule(module, anchor.dataset.module));
    if (own.length) anchor.href = linkTo(worstOf(own), "operators");
  }
}
