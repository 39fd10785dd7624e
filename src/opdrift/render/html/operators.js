// The report's table of operators: its columns, its folding by module, and its part in the selection.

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
  return { title, figure: true, worstFirst: true, sums: true, text: (some) => (number(some) === null ? "" : write(number(some))), key: (some) => [number(some)] };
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
  return { title, figure: true, worstFirst: true, sums: true, text: (some) => largest(some).map(({ text }) => text).join(", "), key };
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
  { title: "Allowed", text: ([o]) => o.local?.allowed, key: ([o, other]) => (o.local?.allowed && !other ? errorKey(o.local.unit, o.local.tolerance) : []), figure: true, worstFirst: true },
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

function modulePaths({ module }) {
  const parts = module ? module.split(".") : [];
  return parts.map((_, depth) => parts.slice(0, depth + 1).join("."));
}

const alone = (operator, depth) => ({ operator, members: [operator], depth });

// A row is one operator, or a module with its `members`.
class OperatorTable extends Table {
  column = COLUMNS[0];
  open = new Set(operators.filter(ONLY.wrong).flatMap(modulePaths));

  keyOf(row) {
    return this.column.key(row.members);
  }

  terms() {
    return this.search.value.toLowerCase().replace(/\bon (the )?cpu/, "cpu").match(/in part\b|\S+/g) ?? [];
  }

  has(o, term) {
    // A source line or a partitioner's reason can have the word too.
    if (term === "cpu") return o.onCpu;
    o.words ??= [o.id, o.op, o.module, o.line?.place, o.line?.text, o.runsOn, o.became, o.cpuReason, o.label].join("\n").toLowerCase();
    return o.words.includes(term);
  }

  passes(operator) {
    return ONLY[byId("only").value](operator);
  }

  rowsOf(some) {
    byId("filtered-out").hidden = !selection.operator || some.includes(selection.operator);
    return byId("by-module").checked ? [...this.folded(some, 0)] : this.sorted(some.map((operator) => alone(operator, 0)));
  }

  *folded(some, depth) {
    const groups = [...Map.groupBy(some, (o) => modulePaths(o)[depth] ?? o)];
    for (const row of this.sorted(groups.map(([path, members]) => (members[1] ? { path, members, depth } : alone(members[0], depth))))) {
      yield row;
      if (this.open.has(row.path)) yield* this.folded(row.members, depth + 1);
    }
  }

  view({ operator, path, members, depth }) {
    // The rows above a module show the rest of its path.
    const head = operator
      ? element("a", { href: linkTo(operator), tabindex: -1 }, operator.id)
      : element("button", { type: "button", tabindex: -1, "aria-expanded": this.open.has(path) }, `${path.split(".")[depth]} (${members.length})`);
    const cells = COLUMNS.slice(1).map((column) => {
      const text = operator || column.sums ? column.text(members) : column.style === "path" ? path : "";
      return cell(text, column.figure ? "figure" : column.style);
    });
    const first = element("td", { style: `--depth: ${depth}` }, head);
    const row = element("tr", { class: LEVELS[worstOf(members).level] }, first, ...cells);
    row.addEventListener("click", ({ target }) => {
      if (operator) return target === head || select(operator);
      if (!this.open.delete(path)) this.open.add(path);
      const position = row.sectionRowIndex;
      this.arrange();
      this.draw();
      this.body.rows[position].querySelector("button").focus({ preventScroll: true });
    });
    return row;
  }

  draw() {
    super.draw();
    tabStop(this.body, this.body.querySelector("a, button"));
    this.markSelected();
  }

  selectedRow() {
    return this.rows.findIndex(({ operator }) => operator && operator === selection.operator);
  }

  markSelected() {
    const row = this.mark(this.selectedRow());
    tabStop(this.body, row?.querySelector("a"));
    return row;
  }

  // The reader's search stays, even if it hides the selected operator.
  followSelection() {
    const { operator } = selection;
    const hidden = operator && this.selectedRow() < 0;
    if (hidden) {
      for (const path of modulePaths(operator)) this.open.add(path);
      this.arrange();
    }
    const position = this.selectedRow();
    byId("filtered-out").hidden = !operator || position >= 0;
    const page = position < 0 ? this.page : Math.floor(position / PAGE_ROWS);
    if (hidden || page !== this.page) this.turnTo(page);
    const row = this.markSelected();
    if (row) reveal(this.scroller, row);
  }
}

function startOperators() {
  const headings = COLUMNS.map(({ title, figure }) => element("th", { scope: "col", class: figure ? "figure" : "" }, title));
  byId("table").tHead.rows[0].append(...headings);
  const table = new OperatorTable(byId("table"), COLUMNS, operators);
  byId("filtered-out").querySelector("button").addEventListener("click", () => {
    table.clearFilters();
    table.followSelection();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search) return;
    event.preventDefault();
    table.search.focus();
  });
  arrowKeys(table.body, "a, button");
  listeners.push(() => table.followSelection());
  table.refresh();
}
