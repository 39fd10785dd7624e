// Local and cumulative error in running order, with a panel for each unit.

const UNITS = { LSB: "error in LSB", relative: "relative error", absolute: "absolute error" };
const MOST_LABELLED = 6;
const MOST_NAMED = 16;

// A logarithmic scale that also has a place for zero and for NaN or infinity.
function errorScale(unit, values) {
  const finite = values.filter((value) => value > 0 && value < Infinity);
  const most = finite.reduce((a, b) => Math.max(a, b), unit === "relative" ? 1e-30 : 2);
  let place = (value) => Math.log10(1 + value);
  let ticks = [1, 2, 5, 10, 20, 50, 100, 200];
  let label = String;
  if (unit === "relative" || most > 500) {
    const top = finite.length ? Math.ceil(Math.log10(most)) : -3;
    const least = unit === "relative" ? finite.reduce((a, b) => Math.min(a, b), 10 ** (top - 1)) : 1;
    const bottom = Math.max(Math.floor(Math.log10(least)), Math.min(top, 0) - 9);
    const step = Math.ceil((top - bottom + 1) / 7);
    place = (value) => (value > 0 ? Math.max(Math.log10(value), bottom) - bottom + step : 0);
    ticks = Array.from({ length: Math.floor((top - bottom) / step) + 1 }, (_, n) => Number(`1e${bottom + n * step}`));
    const written = (value) => value.toLocaleString("en", { maximumSignificantDigits: 1 });
    label = (value) => (unit === "relative" ? `${written(100 * value)}%` : written(value));
  }
  const labels = new Map([[0, "0"], ...ticks.map((tick) => [place(tick), label(tick)])]);
  let top = place(finite.length ? most : ticks[1]);
  if (values.includes(Infinity)) {
    for (const tick of labels.keys()) if (tick > top * 1.05) labels.delete(tick);
    labels.set((top *= 1.2), "NaN, ∞");
  }
  return { top, labels, place: (value) => (value === Infinity ? top : place(value)) };
}

// Where several operators share a few pixels, a click means the worst of them.
function pick(x, { start, end }) {
  const reach = Math.max(0.5, (end - start) / 300);
  const near = operators.filter((o) => Math.abs(o.index - x) <= reach);
  if (near.length) select(worstOf(near));
}

function alongPanel(colours, unit, xRange, main, last) {
  const having = (kind) => operators.filter((o) => o[kind]?.unit === unit);
  const [local, cumulative] = [having("local"), having("cumulative")];
  const limited = local.filter((o) => o.local.tolerance !== null);
  const values = [...local.map((o) => o.local.error), ...limited.map((o) => o.local.tolerance)];
  const { top, labels, place } = errorScale(unit, [...values, ...cumulative.map((o) => o.cumulative.error)]);
  const zoom = new Bokeh.BoxZoomTool({ dimensions: "width" });
  const panel = figure(colours, {
    height: (main ? 220 : 130) + (last ? 40 : 0),
    x_range: xRange,
    y_range: range(-0.08 * top, 1.3 * top),
    y_axis_label: UNITS[unit],
    x_axis_label: last ? "operators in running order" : null,
    min_border_left: 100,
    js_event_callbacks: { tap: [{ execute: ({ x }) => pick(x, xRange) }] },
    ...(operators.length > MOST_NAMED && { tools: [zoom, "reset"], toolbar_location: "right" }),
  });
  panel.toolbar.logo = null;
  const ticker = new Bokeh.FixedTicker({ ticks: [...labels.keys()] });
  panel.yaxes[0].setv({ ticker, major_label_overrides: labels });
  panel.ygrids[0].ticker = ticker;
  panel.xaxes[0].setv({ visible: last, ticker: wholeTicks(operators.length > MOST_NAMED ? 10 : 2 * MOST_NAMED) });
  if (operators.length <= MOST_NAMED) {
    // Bokeh would take a plain string between dollar signs for TeX.
    const name = ({ id }) => new Bokeh.PlainText({ text: id.length > 120 / operators.length ? `${id.slice(0, 120 / operators.length)}…` : id });
    panel.xaxes[0].major_label_overrides = new Map(operators.map((o) => [o.index, name(o)]));
  }

  const xs = (some) => some.map((o) => o.index);
  const bars = (some, colour, least) => {
    const source = columns({ x: xs(some), y: some.map((o) => place(o.local.error)) });
    // The outline keeps a bar visible where thousands share the width.
    panel.vbar({ x: field("x"), top: field("y"), width: Math.min(0.6, operators.length / 40), color: colour, line_width: least, source });
  };
  bars(local.filter((o) => o.level < BEYOND && o.level !== UNSEEN), colours.accent, 1);
  bars(local.filter((o) => o.level === UNSEEN), colours.rule, 1);
  const drift = columns({ x: xs(cumulative), y: cumulative.map((o) => place(o.cumulative.error)) });
  const wrong = (o) => o.level >= BEYOND && excess(o) > 1;
  bars(local.filter((o) => o.level >= BEYOND && !wrong(o)), colours.accent, 1);
  panel.line({ x: field("x"), y: field("y"), color: colours.warn, line_width: 2, source: drift });
  bars(local.filter(wrong), colours.bad, 3);
  if (cumulative.length < 150) panel.scatter({ x: field("x"), y: field("y"), color: colours.warn, size: 5, source: drift });
  const steps = { x: [], y: [] };
  limited.forEach((o, position) => {
    if (limited[position - 1]?.index !== o.index - 1) steps.x.push(NaN), steps.y.push(NaN);
    steps.x.push(o.index - 0.5, o.index + 0.5);
    steps.y.push(place(o.local.tolerance), place(o.local.tolerance));
  });
  panel.line({ x: field("x"), y: field("y"), color: colours.text, line_dash: [5, 4], line_width: 1.2, source: columns(steps) });

  const here = (o) => (o.local ? o.local.unit === unit : main);
  const unseen = operators.filter((o) => o.level === UNSEEN && here(o));
  panel.scatter({ x: field("x"), y: -0.04 * top, marker: "x", size: 8, color: colours.text, source: columns({ x: xs(unseen) }) });
  const blamed = operators.filter((o) => o.level === BLAMED && here(o) && o.runsOn);
  const flags = columns({ x: xs(blamed) });
  panel.scatter({ x: field("x"), y: 1.08 * top, marker: "inverted_triangle", size: 11, color: colours.bad, source: flags });
  const labelled = [];
  for (const { number, stage, operators: [first] } of findings.slice(0, MOST_LABELLED)) {
    if (!blamed.includes(first) || labelled.some((x) => Math.abs(x - first.index) < operators.length / 8)) continue;
    labelled.push(first.index);
    const along = (first.index + 0.5) / operators.length;
    const style = { text_color: colours.bad, text_font_size: "12px", text_font_style: "bold" };
    const text_align = along < 0.06 ? "left" : along > 0.94 ? "right" : "center";
    panel.add_layout(new Bokeh.Label({ x: first.index, y: 1.14 * top, text: `Finding ${number} (${stage})`, text_align, ...style }));
  }
  return panel;
}

function startAlong() {
  const canvas = new Canvas(byId("along-charts"));
  const count = (unit) => operators.filter((o) => o.local?.unit === unit).length;
  const units = Object.keys(UNITS).filter(count).sort((a, b) => count(b) - count(a));
  let cursors = [];
  const moveCursors = () => cursors.forEach((move) => move(selection.operator?.index));
  const draw = () =>
    canvas.draw((colours) => {
      const xRange = range(-0.5, operators.length - 0.5);
      const panels = units.map((unit, n) => alongPanel(colours, unit, xRange, n === 0, n === units.length - 1));
      cursors = panels.map((panel) => cursorIn(panel, colours));
      moveCursors();
      return [[new Bokeh.Column({ children: panels, sizing_mode: "stretch_width" }), canvas.container]];
    });
  sideKeys(canvas.container, operators, () => selection.operator, select);
  listeners.push(moveCursors);
  return draw;
}
