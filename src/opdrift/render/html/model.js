// The report's data, and the few helpers that all its views use.

const data = JSON.parse(document.getElementById("data").textContent);

// As `Level` in status.py.
const LEVELS = ["exact", "small", "within", "unseen", "beyond", "blamed"];
const [UNSEEN, BEYOND, BLAMED] = [3, 4, 5];
const SIGNS = ["", "", "", "? ", "△ ", "✗ "];

const lines = data.lines.map(([file, number, text]) => ({
  file: data.files[file],
  place: `${data.files[file].split(/[/\\]/).pop()}:${number}`,
  number,
  text,
  operators: [],
  callees: [],
  findings: [],
}));

const operators = data.operators.map((row, index) => {
  const [id, op, module, line, callers, runsOn, onCpu, cpuReason, became, ...measured] = row;
  const [level, label, findings, segment, local, cumulative, metrics] = measured;
  const deviation = (figures) => {
    if (!figures) return null;
    const [unit, error, tolerance, text, allowed] = figures;
    return { unit, error: error ?? Infinity, tolerance, text, allowed };
  };
  const operator = { index, id, op, module, runsOn, onCpu, cpuReason, became, level, label, findings, segment, metrics };
  Object.assign(operator, { line: lines[line], local: deviation(local), cumulative: deviation(cumulative), scales: [] });
  operator.line?.operators.push(operator);
  for (const caller of callers) lines[caller].callees.push(operator);
  return operator;
});
const operatorsById = new Map(operators.map((operator) => [operator.id, operator]));

const findings = data.findings.map((finding, index) => ({
  ...finding,
  number: index + 1,
  operators: finding.operators.map((number) => operators[number]),
  lines: finding.lines.map((number) => lines[number]),
}));
for (const finding of findings) for (const line of finding.lines) line.findings.push(finding);

// The tensors of one quantization scale, with the share of the output's noise that they make.
const scales = data.scales.map(([maker, kind, bits, sqnr, cost, range, clipped, histogram], index) => {
  const operator = Array.isArray(maker) ? undefined : operators[maker];
  const [id, module, line] = operator ? [operator.id, operator.module, operator.line] : [maker[0], maker[1], lines[maker[2]]];
  const scale = { index, operator, id, module, line, kind, weight: kind === "weight", bits, sqnr, cost, range, clipped, histogram, share: 10 ** (-sqnr / 10) };
  operator?.scales.push(scale);
  return scale;
});
const allNoise = scales.reduce((sum, { share }) => sum + share, 0);
for (const scale of scales) scale.share /= allNoise;
const costliest = scales.toSorted((a, b) => a.sqnr - b.sqnr);

const brief = (value) => String(Number(value.toPrecision(4)));
const share = (value) => (value > 0 && value < 0.00005 ? "<0.01%" : `${(100 * value).toFixed(value && value < 0.01 ? 2 : 1)}%`);
const inModule = (module, path) => `${module}.`.startsWith(`${path}.`);
const status = (operator) => SIGNS[operator.level] + operator.label;

// A table cell. The isolation keeps a path's characters in order, although its cell is cut from the left.
const cell = (text, style = "") => element("td", { class: style, title: text ?? "" }, text && (style === "path" ? element("bdi", {}, text) : text));

// The newer clipboard API is missing on a page that is served over plain HTTP, as CI artifacts often are.
function copy(text, control) {
  const put = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
  document.addEventListener("copy", put);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", put);
  control.dataset.label ??= control.textContent;
  control.textContent = copied ? "Copied" : "The browser refused to copy";
  setTimeout(() => (control.textContent = control.dataset.label), 2000);
}

// Left and right arrows on a chart step through its items.
function sideKeys(chart, items, current, choose) {
  chart.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowLeft: -1, End: Infinity, Home: -Infinity }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(items[Math.max(0, Math.min(items.length - 1, (current()?.index ?? -1) + step))]);
  });
}

// The local error as a multiple of its tolerance, which can be compared across units.
function excess({ local }) {
  if (!local) return null;
  return local.error === 0 ? 0 : local.error / (local.tolerance ?? 0);
}

function worstOf(some) {
  return some.reduce((worst, next) => ((next.level - worst.level || excess(next) - excess(worst)) > 0 ? next : worst));
}

// Makes a list one stop for the Tab key, with arrow keys inside it.
function arrowKeys(container, selector) {
  container.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: 15, PageUp: -15, End: Infinity, Home: -Infinity }[event.key];
    const items = step ? [...container.querySelectorAll(selector)] : [];
    if (!items.includes(event.target)) return;
    event.preventDefault();
    items[Math.max(0, Math.min(items.length - 1, items.indexOf(event.target) + step))].focus();
  });
  container.addEventListener("focusin", ({ target }) => target.matches(selector) && tabStop(container, target));
}

function tabStop(container, item) {
  if (!item) return;
  container.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  item.setAttribute("tabindex", 0);
}
