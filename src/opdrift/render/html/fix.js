// The attempts of a fix, as quality against cost.

const MARKS = { simulated: ["circle", 9], lowered: ["circle", 10], "the check": ["square", 11], chosen: ["star", 22] };
// An exact output has 300 dB, which would flatten all the rest.
const MOST_DB = 160;

function attemptsChart(colours, cost) {
  const points = data.attempts
    .map(({ kind, sqnr, costs }, number) => ({ kind, number, x: costs[cost], y: sqnr === null ? null : Math.max(-20, Math.min(MOST_DB, sqnr)) }))
    .filter(({ x, y }) => x !== undefined && y !== null);
  const left = data.attempts.length - points.length;
  byId("fix-unplotted").textContent = left ? `Not plotted: ${counted(left, "attempt")} that failed, or whose cost of this kind is unknown.` : "";
  const span = (values) => padded(...padded(Math.min(...values), Math.max(...values)));
  // A difference of a few bytes must not fill the axis.
  const xs = span([...points.map(({ x }) => x), 0.95 * points[0].x, 1.05 * points[0].x]);
  const ys = span([...points.map(({ y }) => y), data.limit ?? points[0].y]);
  const made = figure(colours, { height: 300, x_range: range(...xs), y_range: range(...ys), x_axis_label: cost, y_axis_label: "SQNR in dB" });
  if (points.every(({ x }) => Number.isInteger(x))) made.xaxes[0].ticker = wholeTicks(6);
  made.xaxes[0].formatter = new Bokeh.NumeralTickFormatter({ format: "0,0.[00]" });
  if (data.limit !== null) dashed(made, colours, "width", data.limit);
  for (const [kind, [marker, size]] of Object.entries(MARKS)) {
    const own = points.filter((point) => point.kind === kind);
    const colour = { chosen: colours.good, "the check": colours.bad }[kind] ?? colours.accent;
    const source = columns({ x: own.map(({ x }) => x), y: own.map(({ y }) => y) });
    made.scatter({ x: field("x"), y: field("y"), marker, size, line_color: colour, fill_color: kind === "simulated" ? null : colour, source });
  }
  // Points that overlap share one label.
  const labels = [];
  for (const point of points) {
    const near = labels.find(({ x, y }) => Math.abs(x - point.x) < (xs[1] - xs[0]) / 20 && Math.abs(y - point.y) < (ys[1] - ys[0]) / 16);
    if (near) near.numbers.push(point.number);
    else labels.push({ x: point.x, y: point.y, numbers: [point.number] });
  }
  for (const { x, y, numbers } of labels) {
    const label = { x, y, text: numbers.length > 5 ? `${numbers.slice(0, 3).join(", ")} and ${numbers.length - 3} more` : numbers.join(", ") };
    const side = label.x > (xs[0] + xs[1]) / 2 ? { x_offset: -14, text_align: "right" } : { x_offset: 14 };
    made.add_layout(new Bokeh.Label({ ...label, ...side, text_baseline: "middle", text_color: colours.text, text_font_size: "12px" }));
  }
  return made;
}

function startFix() {
  byId("copy-snippet")?.addEventListener("click", ({ target }) => copy(byId("snippet").textContent, target));
  if (!byId("fix-chart")) return null;
  const measured = data.attempts.filter(({ sqnr }) => sqnr !== null);
  const known = (cost) => measured.map(({ costs }) => costs[cost]).filter((value) => value !== undefined);
  // First comes a cost that tells the attempts apart, and of those the one that most attempts have.
  const merit = (cost) => (Math.max(...known(cost)) > 1.01 * Math.min(...known(cost))) * measured.length + known(cost).length;
  const costs = [...new Set(measured.flatMap((attempt) => Object.keys(attempt.costs)))].sort((a, b) => merit(b) - merit(a));
  byId("fix-chart").parentElement.hidden = !costs.length || !window.Bokeh;
  if (byId("fix-chart").parentElement.hidden) return byId("fix-chart").remove();
  byId("fix-cost").append(...costs.map((cost) => element("option", {}, cost)));
  const canvas = new Canvas(byId("fix-chart"));
  const draw = () => canvas.draw((colours) => [[attemptsChart(colours, byId("fix-cost").value), canvas.container]]);
  byId("fix-cost").addEventListener("change", draw);
  return draw;
}
