// The table of operators. It is drawn a page at a time, so a model's size does not slow it.

const PAGE_ROWS = 100;
const ONLY = {
  all: () => true,
  wrong: ({ level }) => level >= BEYOND,
  unseen: ({ level }) => level === UNSEEN,
  cpu: ({ onCpu }) => onCpu,
};

function sizeText(bytes) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6], ["KB", 1e3]].find(([, least]) => bytes >= least) ?? ["B", 1];
  return `${(bytes / size).toFixed(size > 1 ? 1 : 0)} ${unit}`;
}

// A column of figures makes its text and its key for sorting of the same number, for one operator or for a module's.
function figureColumn(title, number, write) {
  return { title, figure: true, sums: true, text: (some) => (number(some) === null ? "" : write(number(some))), key: (some) => [number(some)] };
}

function estimateColumn(name) {
  const total = (some) => {
    const known = some.map((o) => o.metrics[data.metrics.indexOf(name)]).filter((value) => value !== null);
    return known.length ? known.reduce((a, b) => (name.startsWith("peak_") ? Math.max(a, b) : a + b)) : null;
  };
  const title = name.replace(/_bytes$/, "").replaceAll("_", " ").replace(/sram|mac|^./g, (letters) => letters.toUpperCase());
  return figureColumn(title, total, name.endsWith("_bytes") ? sizeText : whole);
}

// Errors in different units cannot be compared, so they sort by unit first. The unit of the worst local error leads.
const UNIT_ORDER = [...new Set([operators.reduce((a, b) => (excess(b) > excess(a) ? b : a), {}).local?.unit, "LSB", "relative", "absolute"])];
const errorKey = (unit, error) => [error === Infinity ? 1 : -UNIT_ORDER.indexOf(unit), error];

// A module shows its largest error in each unit.
function errorColumn(title, kind) {
  const largest = (some) =>
    [...Map.groupBy(some.map((o) => o[kind]).filter(Boolean), ({ unit }) => unit).values()]
      .map((alike) => alike.reduce((a, b) => (b.error > a.error ? b : a)))
      .sort((a, b) => compared(errorKey(b.unit, b.error), errorKey(a.unit, a.error)));
  const key = (some) => largest(some).slice(0, 1).flatMap(({ unit, error }) => errorKey(unit, error));
  return { title, figure: true, sums: true, text: (some) => largest(some).map(({ text }) => text).join(", "), key };
}

function noiseShare(some) {
  const own = some.flatMap((o) => o.scales);
  return own.length ? own.reduce((sum, scale) => sum + scale.share, 0) : null;
}

const textColumn = (title, text, style) => ({ title, style, text: ([o]) => text(o), key: ([o]) => [text(o) || null] });

// `text` and `key` take a row's operators. Only a column that `sums` shows anything for a folded module.
const COLUMNS = [
  { title: "Id", key: ([o]) => [o.index] },
  { title: "Status", text: (some) => status(worstOf(some)), key: (some) => [worstOf(some).level, excess(worstOf(some))], sums: true, worstFirst: true, style: "mark" },
  errorColumn("Local", "local"),
  { title: "Allowed", text: ([o]) => o.local?.allowed, key: ([o, other]) => (o.local?.allowed && !other ? errorKey(o.local.unit, o.local.tolerance) : []), figure: true },
  errorColumn("Cumulative", "cumulative"),
  ...data.metrics.filter((name) => name === "cycles").map(estimateColumn),
  ...(scales.length ? [figureColumn("Share of quantization noise", noiseShare, share)] : []),
  textColumn("Operator", (o) => o.op.replace(/^aten\.|\.default$/g, ""), "free"),
  textColumn("Module", (o) => o.module, "path"),
  textColumn("Line", (o) => o.line?.place),
  textColumn("Runs on", (o) => o.runsOn),
  textColumn("Became", (o) => o.became || o.cpuReason, "free"),
  ...data.metrics.filter((name) => name !== "cycles").map(estimateColumn),
];

const table = { column: COLUMNS[0], descending: false, open: new Set(), rows: [], page: 0 };
const naturally = new Intl.Collator("en", { numeric: true }).compare;

function modulePaths({ module }) {
  const parts = module ? module.split(".") : [];
  return parts.map((_, depth) => parts.slice(0, depth + 1).join("."));
}

function wanted() {
  const terms = byId("search").value.toLowerCase().replace(/\bon (the )?cpu/, "cpu").match(/in part\b|\S+/g) ?? [];
  const matches = (o) => {
    o.words ??= [o.id, o.op, o.module, o.line?.place, o.line?.text, o.runsOn, o.became, o.cpuReason, o.label].join("\n").toLowerCase();
    // A source line or a partitioner's reason can have the word too.
    return terms.every((term) => (term === "cpu" ? o.onCpu : o.words.includes(term)));
  };
  return operators.filter((o) => ONLY[byId("only").value](o) && (!terms.length || matches(o)));
}

function compared(one, other) {
  const order = (a, b) => (typeof a === "string" ? naturally(a, b) : (a > b) - (a < b));
  return one.reduce((found, part, number) => found || order(part, other[number]), 0);
}

// What has no value goes last either way.
function sorted(rows) {
  const blank = ([first]) => (first ?? null) === null;
  return rows
    .map((row) => [table.column.key(row.members), row])
    .sort(([a], [b]) => blank(a) - blank(b) || (blank(a) ? 0 : compared(a, b) * (table.descending ? -1 : 1)))
    .map(([, row]) => row);
}

const alone = (operator, depth) => ({ operator, members: [operator], depth });

function* folded(some, depth) {
  const groups = [...Map.groupBy(some, (o) => modulePaths(o)[depth] ?? o)];
  for (const row of sorted(groups.map(([path, members]) => (members[1] ? { path, members, depth } : alone(members[0], depth))))) {
    yield row;
    if (table.open.has(row.path)) yield* folded(row.members, depth + 1);
  }
}

function arrange() {
  const some = wanted();
  table.rows = byId("by-module").checked ? [...folded(some, 0)] : sorted(some.map((operator) => alone(operator, 0)));
  byId("count").textContent = `${some.length < operators.length ? `${whole(some.length)} of ` : ""}${counted(operators.length, "operator")}`;
  byId("filtered-out").hidden = !selection.operator || some.includes(selection.operator);
}

function rowView({ operator, path, members, depth }) {
  // The rows above a module show the rest of its path.
  const head = operator
    ? element("a", { href: linkTo(operator), tabindex: -1 }, operator.id)
    : element("button", { type: "button", tabindex: -1, "aria-expanded": table.open.has(path) }, `${path.split(".")[depth]} (${members.length})`);
  const cells = COLUMNS.slice(1).map((column) => {
    const text = operator || column.sums ? column.text(members) : column.style === "path" ? path : "";
    return cell(text, column.figure ? "figure" : column.style);
  });
  const first = element("td", { style: `padding-left: ${8 + 16 * depth}px` }, head);
  const row = element("tr", { class: LEVELS[worstOf(members).level] }, first, ...cells);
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

// The reader's search stays, even if it hides the selected operator.
function followSelection() {
  const { operator } = selection;
  const hidden = operator && selectedRow() < 0;
  if (hidden) {
    for (const path of modulePaths(operator)) table.open.add(path);
    arrange();
  }
  byId("filtered-out").hidden = !operator || selectedRow() >= 0;
  const page = selectedRow() < 0 ? table.page : Math.floor(selectedRow() / PAGE_ROWS);
  if (hidden || page !== table.page) turnTo(page);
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
  byId("filtered-out").querySelector("button").addEventListener("click", () => {
    [byId("search").value, byId("only").value] = ["", "all"];
    refresh();
    followSelection();
  });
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
