// What is selected lives in the address, as #op=ID or #finding=N, so that every selection has a link.

const selection = { operator: null, finding: null, line: null };
const listeners = [];

const linkTo = (operator, view) => `#op=${encodeURIComponent(operator.id)}${view ? `&view=${view}` : ""}`;

function select(operator) {
  location.replace(linkTo(operator));
}

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (!address.has("op") && !address.has("finding")) return;
  const named = operatorsById.get(address.get("op"));
  const finding = findings[(named ? named.findings[0] : address.get("finding")) - 1];
  const line = named ? named.line : finding?.lines[address.get("line") ?? 0];
  const operator = named ?? finding?.operators.find((blamed) => blamed.line === line) ?? finding?.operators[0];
  Object.assign(selection, { operator, finding, line });
  for (const listener of listeners) listener();
  const view = byId(address.get("view"));
  if (view) {
    view.scrollIntoView();
    const current = view.querySelector('.scroller [aria-current="true"]');
    (current?.querySelector("a") ?? current ?? view).focus({ preventScroll: true });
  }
}

function showSelected() {
  const { operator, finding } = selection;
  for (const card of document.querySelectorAll(".finding")) {
    card.setAttribute("aria-current", card.id === `finding-${finding?.number}`);
  }
  byId("selected").hidden = !operator;
  if (!operator) return;
  const { local, cumulative, line } = operator;
  const span = (text) => text && element("span", {}, text);
  const link = (view, text) => byId(view) && element("a", { href: linkTo(operator, view) }, text);
  byId("selected").replaceChildren(
    element(
      "p",
      { class: "links" },
      element("b", {}, operator.id),
      span(operator.op + (operator.module && ` in ${operator.module}`)),
      element("b", { class: operator.level === BLAMED ? "bad" : "" }, status(operator)),
      span(local && `local ${local.text}${local.allowed && ` (${local.allowed} allowed)`}`),
      span(operator.segment > 1 && `measured on a segment of ${operator.segment}`),
      span(cumulative && `cumulative ${cumulative.text}`),
    ),
    element(
      "p",
      { class: "links" },
      line && link("source", line.place),
      link("operators", "Table"),
      local && link("along", "Chart"),
      finding && link(`finding-${finding.number}`, `Finding ${finding.number}`),
      finding?.plots && link("tensors", "Plots"),
      element("a", { href: linkTo(operator, "operators"), title: "Copy this link to point someone here" }, "Link"),
      span(operator.runsOn + (operator.became && `, as ${operator.became}`)),
      span(operator.cpuReason),
      element("a", { href: "#op=", style: "margin-left: auto" }, "Close (Esc)"),
    ),
  );
}

function startSelection() {
  listeners.push(showSelected);
  addEventListener("hashchange", readAddress);
  // A link to the present address fires no event, but should still lead to its view.
  addEventListener("click", ({ target }) => target.closest?.("a")?.hash === location.hash && readAddress());
  addEventListener("keydown", ({ key, target }) => key === "Escape" && !target.value && location.replace("#op="));
  for (const anchor of document.querySelectorAll("[data-operator]")) {
    const operator = operatorsById.get(anchor.dataset.operator);
    if (operator) anchor.href = linkTo(operator, "operators");
  }
}
