// The tables of a sweep and a survey. Their rows come with the page, so it can be read without scripts too.
//
// The template marks what the text does not say:
//   data-words                   on a row: what the search reads, in place of the row's text
//   data-rank                    on a cell: numbers to sort by, in place of its text; higher is worse
//   data-target, data-verdicts   on a row, or on its parts: what the filters read

class ResultsTable extends Table {
  chosen(name) {
    return this.control(`[name=${name}]`)?.value;
  }

  has(row, term) {
    return (row.dataset.words ?? [...row.cells].map((cell) => cell.textContent).join("\n")).toLowerCase().includes(term);
  }

  // The verdict has to be that of the chosen target.
  passes(row) {
    const [target, verdict] = [this.chosen("target"), this.chosen("verdict")];
    if (!target && !verdict) return true;
    const fits = ({ dataset }) => (!target || dataset.target === target) && (!verdict || dataset.verdicts?.split(" ").includes(verdict));
    return [row, ...row.querySelectorAll("[data-target]")].some(fits);
  }

  keyOf(row) {
    const { dataset, textContent } = row.cells[this.column.number];
    return dataset.rank === undefined ? [textContent.trim() || null] : (dataset.rank.match(/\S+/g) ?? []).map(Number);
  }

  view(row) {
    row.removeAttribute("aria-current");
    return row;
  }

  draw() {
    super.draw();
    const target = this.chosen("target");
    for (const part of this.table.querySelectorAll("[data-target]")) part.hidden = Boolean(target) && part.dataset.target !== target;
  }

  // A linked row may be filtered out, or on another page.
  goTo(id) {
    const row = this.items.find((item) => item.id && item.id === id);
    if (!row) return;
    if (!this.rows.includes(row)) this.clearFilters();
    this.turnTo(Math.floor(this.rows.indexOf(row) / PAGE_ROWS));
    this.mark(this.rows.indexOf(row)).scrollIntoView();
  }
}

const tables = [...document.querySelectorAll("table.results")].map((table) => {
  const rows = [...table.tBodies[0].rows];
  const columns = [...table.tHead.rows[0].cells].map((_, number) => ({ number, worstFirst: rows[0]?.cells[number].hasAttribute("data-rank") }));
  return new ResultsTable(table, columns, rows);
});

function followLink() {
  const id = new URLSearchParams(`id=${location.hash.slice(1)}`).get("id");
  for (const table of tables) table.goTo(id);
}

for (const table of tables) table.refresh();
addEventListener("hashchange", followLink);
// A link to the present address fires no event.
addEventListener("click", ({ target }) => target.closest?.("a")?.href === location.href && followLink());
followLink();
