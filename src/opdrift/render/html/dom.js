// The helpers that every page uses. Text only ever enters a page as text nodes.

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const whole = (value) => value?.toLocaleString("en", { maximumFractionDigits: 1 });

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter((child) => child));
  return made;
}

// Scrolls a list to an item, and leaves the page where it is.
function reveal(scroller, item) {
  const [outer, inner] = [scroller.getBoundingClientRect(), item.getBoundingClientRect()];
  if (inner.top < outer.top + 30 || inner.bottom > outer.bottom) scroller.scrollTop += inner.top - outer.top - outer.height / 2;
}

// In a narrow window a row's cells stand under each other, so each needs its column's title.
function labelled(row, table) {
  for (const cell of row.cells) if (cell.colSpan === 1) cell.dataset.label = table.tHead.rows[0].cells[cell.cellIndex].textContent;
  return row;
}
