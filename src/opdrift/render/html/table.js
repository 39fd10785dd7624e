// The table that every page sorts and filters. It is drawn a page at a time, so its length does not slow it.

const PAGE_ROWS = 100;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

function compared(one, other) {
  const order = (a, b) => (typeof a === "string" ? naturally(a, b) : (a > b) - (a < b));
  return one.reduce((found, part, number) => found || order(part, other[number]), 0);
}

// Drives the markup of table.html. A subclass says what its items and rows are:
//   has(item, term)  whether the search finds the item
//   passes(item)     whether the other filters keep it
//   keyOf(row)       a list to sort by, in the present column
//   view(row)        the row's element
class Table {
  // With no column to sort by, the rows keep the order of the items.
  column = null;
  descending = false;
  rows = [];
  page = 0;

  // There is one of `columns` for each heading. One that is `worstFirst` sorts downwards at the first click.
  constructor(table, columns, items) {
    Object.assign(this, { table, columns, items, body: table.tBodies[0], scroller: table.parentElement, noun: table.dataset.noun });
    this.controls = table.closest(".table").querySelector(".controls");
    this.search = this.control("[type=search]");
    columns.forEach((column, number) => {
      const heading = table.tHead.rows[0].cells[number];
      heading.append(element("button", { type: "button" }, ...heading.childNodes));
      heading.addEventListener("click", () => this.sortBy(column, heading));
    });
    this.controls.addEventListener("input", () => this.refresh());
    this.control(".previous").addEventListener("click", () => this.turnTo(this.page - 1));
    this.control(".next").addEventListener("click", () => this.turnTo(this.page + 1));
    this.controls.hidden = false;
  }

  control(selector) {
    return this.controls.querySelector(selector);
  }

  terms() {
    return this.search.value.toLowerCase().match(/\S+/g) ?? [];
  }

  clearFilters() {
    this.search.value = "";
    for (const choice of this.controls.querySelectorAll("select")) choice.selectedIndex = 0;
    this.refresh();
  }

  sortBy(column, heading) {
    this.descending = this.column === column ? !this.descending : Boolean(column.worstFirst);
    this.column = column;
    this.table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", this.descending ? "descending" : "ascending");
    this.refresh();
  }

  // What has no value goes last either way.
  sorted(rows) {
    if (!this.column) return rows;
    const blank = ([first]) => (first ?? null) === null;
    return rows
      .map((row) => [this.keyOf(row), row])
      .sort(([a], [b]) => blank(a) - blank(b) || (blank(a) ? 0 : compared(a, b) * (this.descending ? -1 : 1)))
      .map(([, row]) => row);
  }

  rowsOf(items) {
    return this.sorted(items);
  }

  arrange() {
    const terms = this.terms();
    const some = this.items.filter((item) => this.passes(item) && terms.every((term) => this.has(item, term)));
    this.rows = this.rowsOf(some);
    const part = some.length < this.items.length ? `${whole(some.length)} of ` : "";
    this.control(".count").textContent = part + counted(this.items.length, this.noun);
  }

  draw() {
    const pages = Math.max(1, Math.ceil(this.rows.length / PAGE_ROWS));
    const shown = this.rows.slice(this.page * PAGE_ROWS, (this.page + 1) * PAGE_ROWS);
    this.body.replaceChildren(...shown.map((row) => labelled(this.view(row), this.table)));
    if (!shown.length) this.body.append(element("tr", {}, element("td", { colspan: this.columns.length }, `No ${this.noun} matches.`)));
    this.control(".pages").hidden = pages === 1;
    this.control(".page").textContent = `Page ${this.page + 1} of ${pages}`;
    this.control(".previous").disabled = this.page === 0;
    this.control(".next").disabled = this.page === pages - 1;
  }

  turnTo(page) {
    this.page = page;
    this.draw();
    this.scroller.scrollTop = 0;
  }

  refresh() {
    this.arrange();
    this.turnTo(0);
  }

  // Outlines the row at this position among all rows, and returns its element if it is on the present page.
  mark(position) {
    this.body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const row = this.body.rows[position - this.page * PAGE_ROWS];
    row?.setAttribute("aria-current", true);
    return row;
  }
}
