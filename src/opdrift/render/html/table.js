// The table of operators. It is drawn a page at a time, so a model's size does not slow it.

const PAGE_ROWS = 100;
const ONLY = {
  all: () => true,
  wrong: ({ level }) => level >= BEYOND,
  unseen: ({ level }) => level === UNSEEN,
  cpu: ({ onCpu }) => onCpu,
};
const whole = (value) => value?.toLocaleString("en", { maximumFractionDigits: 1 });

function estimateColumn(name) {
  const key = (o) => o.metrics[data.metrics.indexOf(name)];
  const total = (some) => {
    const known = some.map(key).filter((value) => value !== null);
    return known.length ? whole(known.reduce((a, b) => (name.startsWith("peak_") ? Math.max(a, b) : a + b))) : "";
  };
  const title = name.replaceAll("_", " ").replace(/sram|mac|^./g, (letters) => letters.toUpperCase());
  return { title, text: (o) => whole(key(o)), key, total, figure: true };
}

// `key` sorts where the text would not. `total` sums a module up.
const COLUMNS = [
  { title: "Id", text: (o) => o.id, key: (o) => o.index },
  { title: "Status", text: status, key: (o) => o.level, worstFirst: true, style: "mark", total: (some) => status(worstOf(some)) },
  { title: "Local", text: (o) => o.local?.text, key: excess, figure: true, total: (some) => worstOf(some).local?.text },
  { title: "Allowed", text: (o) => o.local?.allowed, key: (o) => o.local?.tolerance, figure: true },
  { title: "Cumulative", text: (o) => o.cumulative?.text, key: (o) => o.cumulative && -o.cumulative.sqnr, figure: true },
  ...data.metrics.filter((name) => name === "cycles").map(estimateColumn),
  { title: "Operator", text: (o) => o.op.replace(/^aten\.|\.default$/g, ""), style: "free" },
  { title: "Module", text: (o) => o.module, style: "free" },
  { title: "Line", text: (o) => o.line?.place },
  { title: "Runs on", text: (o) => o.runsOn },
  { title: "Became", text: (o) => o.became || o.cpuReason, style: "free" },
  ...data.metrics.filter((name) => name !== "cycles").map(estimateColumn),
];

const table = { column: COLUMNS[0], descending: false, open: new Set(), rows: [], page: 0 };
const naturally = new Intl.Collator("en", { numeric: true }).compare;

function modulePaths({ module }) {
  const parts = module ? module.split(".") : [];
  return parts.map((_, depth) => parts.slice(0, depth + 1).join("."));
}

function wanted() {
  const terms = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (o) => {
    o.words ??= [o.id, o.op, o.module, o.line?.place, o.line?.text, o.runsOn, o.became, o.cpuReason, o.label].join("\n").toLowerCase();
    return terms.every((term) => o.words.includes(term));
  };
  return operators.filter((o) => ONLY[byId("only").value](o) && (!terms.length || matches(o)));
}

function sorted(some) {
  const key = table.column.key ?? ((o) => table.column.text(o) || null);
  const order = (a, b) => (typeof a === "string" ? naturally(a, b) : (a > b) - (a < b));
  // What has no value goes last either way.
  return some
    .map((o) => [key(o) ?? null, o])
    .sort(([a], [b]) => (a === null) - (b === null) || (a === null ? 0 : order(a, b) * (table.descending ? -1 : 1)))
    .map(([, o]) => o);
}

function* folded(some, depth) {
  for (const [path, members] of Map.groupBy(some, (o) => modulePaths(o)[depth] ?? o)) {
    if (typeof path !== "string" || members.length === 1) {
      yield { operator: members[0], depth };
      continue;
    }
    yield { path, members, depth };
    if (table.open.has(path)) yield* folded(members, depth + 1);
  }
}

function arrange() {
  const some = sorted(wanted());
  table.rows = byId("by-module").checked ? [...folded(some, 0)] : some.map((operator) => ({ operator, depth: 0 }));
  byId("count").textContent = `${some.length < operators.length ? `${whole(some.length)} of ` : ""}${counted(operators.length, "operator")}`;
}

function rowView({ operator, path, members, depth }) {
  const head = operator
    ? element("a", { href: linkTo(operator), tabindex: -1 }, operator.id)
    : element("button", { type: "button", tabindex: -1, "aria-expanded": table.open.has(path) }, `${path} (${members.length})`);
  const cells = COLUMNS.slice(1).map((column) => {
    const text = (operator ? column.text(operator) : column.total?.(members)) ?? "";
    return element("td", { class: column.figure ? "figure" : (column.style ?? ""), title: text }, text);
  });
  const first = element("td", { style: `padding-left: ${8 + 16 * depth}px` }, head);
  const row = element("tr", { class: LEVELS[(operator ?? worstOf(members)).level] }, first, ...cells);
  row.addEventListener("click", ({ target }) => {
    if (operator) return target === head || select(operator);
    if (!table.open.delete(path)) table.open.add(path);
    const position = row.sectionRowIndex;
    arrange();
    drawRows();
    byId("table").tBodies[0].rows[position].querySelector("button").focus({ preventScroll: true });
  });
  return row;
}

function drawRows() {
  const pages = Math.max(1, Math.ceil(table.rows.length / PAGE_ROWS));
  const body = byId("table").tBodies[0];
  body.replaceChildren(...table.rows.slice(table.page * PAGE_ROWS, (table.page + 1) * PAGE_ROWS).map(rowView));
  if (!table.rows.length) body.append(element("tr", {}, element("td", { colspan: COLUMNS.length }, "No operator matches.")));
  byId("pages").hidden = pages === 1;
  byId("page").textContent = `Page ${table.page + 1} of ${pages}`;
  byId("previous").disabled = table.page === 0;
  byId("next").disabled = table.page === pages - 1;
  tabStop(body, body.querySelector("a, button"));
  markRow();
}

const selectedRow = () => table.rows.findIndex(({ operator }) => operator && operator === selection.operator);

function markRow() {
  const body = byId("table").tBodies[0];
  body.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const row = body.rows[selectedRow() - table.page * PAGE_ROWS];
  row?.setAttribute("aria-current", true);
  tabStop(body, row?.querySelector("a"));
  return row;
}

function turnTo(page) {
  table.page = page;
  drawRows();
  byId("table").parentElement.scrollTop = 0;
}

function followSelection() {
  const { operator } = selection;
  const hidden = operator && selectedRow() < 0;
  if (hidden) {
    if (!wanted().includes(operator)) [byId("search").value, byId("only").value] = ["", "all"];
    for (const path of modulePaths(operator)) table.open.add(path);
    arrange();
  }
  const page = Math.floor(selectedRow() / PAGE_ROWS);
  if (operator && (hidden || page !== table.page)) turnTo(page);
  const row = markRow();
  if (row) reveal(byId("table").parentElement, row);
}

function startTable() {
  const refresh = () => (arrange(), turnTo(0));
  const headings = byId("table").tHead.rows[0];
  for (const column of COLUMNS) {
    const heading = element("th", { scope: "col", class: column.figure ? "figure" : "" }, element("button", { type: "button" }, column.title));
    heading.addEventListener("click", () => {
      table.descending = table.column === column ? !table.descending : Boolean(column.figure || column.worstFirst);
      table.column = column;
      headings.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", table.descending ? "descending" : "ascending");
      refresh();
    });
    headings.append(heading);
  }
  for (const operator of operators.filter(ONLY.wrong)) for (const path of modulePaths(operator)) table.open.add(path);
  for (const id of ["search", "only", "by-module"]) byId(id).addEventListener("input", refresh);
  byId("previous").addEventListener("click", () => turnTo(table.page - 1));
  byId("next").addEventListener("click", () => turnTo(table.page + 1));
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
  arrowKeys(byId("table").tBodies[0], "a, button");
  listeners.push(followSelection);
  refresh();
}
