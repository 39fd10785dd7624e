// The four plots of a finding's tensors.

const PLOT_HEIGHT = 240;
// Viridis, which keeps its order in grey and for colour-blind readers.
const MAP_COLOURS = () => Bokeh.Palettes.Viridis.Viridis256;
const RESULTS = { export: "exported", prepare: "prepared", quantize: "quantized", backend: "backend", runtime: "runtime" };

const largest = (errors) => errors.reduce((a, b) => Math.max(a, b ?? 0), 0) || 1;

function padded(low, high) {
  const margin = (high - low) / 20 || Math.abs(high) / 100 || 0.5;
  return [low - margin, high + margin];
}

function smallFigure(colours, options) {
  const made = figure(colours, { height: PLOT_HEIGHT, min_border_right: 14, ...options });
  for (const axis of [...made.xaxes, ...made.yaxes]) axis.ticker.desired_num_ticks = 4;
  return made;
}

function scatterPlot(colours, { scatter }, result) {
  const both = [...scatter.expected, ...scatter.actual];
  const ends = padded(Math.min(...both), Math.max(...both));
  const made = smallFigure(colours, { x_range: range(...ends), y_range: range(...ends), x_axis_label: "reference", y_axis_label: result });
  made.add_layout(new Bokeh.Slope({ gradient: 1, y_intercept: 0, line_color: colours.text, line_dash: [5, 4] }));
  const few = scatter.expected.length < 50;
  const source = columns({ x: scatter.expected, y: scatter.actual });
  made.scatter({ x: field("x"), y: field("y"), size: few ? 8 : 3.5, line_color: null, fill_color: colours.accent, fill_alpha: few ? 0.9 : 0.5, source });
  const chosen = scatter.expected.length < scatter.of ? ` Shown: the worst and a random choice, ${whole(scatter.expected.length)} of ${whole(scatter.of)}.` : "";
  return [made, `Right values lie on the dashed line.${chosen}`];
}

function histogramPlot(colours, { low, high, expected, actual = [] }, marked, options = {}) {
  const edges = Array.from({ length: expected.length + 1 }, (_, n) => low + (n * (high - low)) / expected.length);
  const [left, right] = [edges.slice(0, -1), edges.slice(1)];
  // On a linear scale, the few clipped or stray values would not show.
  const made = smallFigure(colours, {
    x_range: range(...padded(low, high)),
    y_range: range(0.5, 2 * Math.max(5, ...expected, ...actual)),
    y_axis_type: "log",
    x_axis_label: "value",
    y_axis_label: "elements",
    ...options,
  });
  const heights = (counts) => counts.map((count) => count || 0.5);
  const source = columns({ left, right, top: heights(expected) });
  made.quad({ left: field("left"), right: field("right"), top: field("top"), bottom: 0.5, line_color: null, fill_color: colours.accent, fill_alpha: 0.45, source });
  const outline = { x: edges.flatMap((edge) => [edge, edge]), y: [0.5, ...heights(actual).flatMap((y) => [y, y]), 0.5] };
  if (actual.length) made.line({ x: field("x"), y: field("y"), color: colours.bad, line_width: 1.5, source: columns(outline) });
  if (!marked) return [made, ""];
  for (const location of marked) dashed(made, colours, "height", location);
  const beyond = marked[0] < made.x_range.start || marked[1] > made.x_range.end ? ", which reaches beyond the plot" : "";
  return [made, `Dashed: the quantization range, ${marked.map(brief).join(" to ")}${beyond}.`];
}

function profilePlot(colours, { axis, size, step, errors }) {
  const top = largest(errors);
  const made = smallFigure(colours, {
    x_range: range(-0.5, size - 0.5),
    y_range: range(0, 1.1 * top),
    x_axis_label: `index on axis ${axis}`,
    y_axis_label: "largest absolute error",
  });
  made.xaxes[0].ticker = wholeTicks(5);
  const x = errors.map((_, n) => n * step + (step - 1) / 2);
  const source = columns({ x, y: errors.map((error) => error ?? top), colour: errors.map((error) => (error === null ? colours.bad : colours.accent)) });
  made.vbar({ x: field("x"), top: field("y"), width: 0.7 * step, color: field("colour"), source });
  const odd = x.filter((_, n) => errors[n] === null);
  made.scatter({ x: field("x"), y: 1.05 * top, marker: "x", size: 8, color: colours.bad, source: columns({ x: odd }) });
  return [made, `The largest error ${step > 1 ? `in each run of ${step} indices` : "at each index"}.${odd.length ? " × marks NaN or infinity." : ""}`];
}

function mapPlot(colours, { map: { axes, sizes, steps, errors } }) {
  const made = smallFigure(colours, {
    x_range: range(-0.5, sizes[1] - 0.5),
    y_range: range(sizes[0] - 0.5, -0.5),
    x_axis_label: `axis ${axes[1]}`,
    y_axis_label: `axis ${axes[0]}`,
  });
  made.xaxes[0].ticker = wholeTicks(4);
  made.yaxes[0].setv({ ticker: wholeTicks(4), visible: axes[0] !== null });
  const flat = errors.flat();
  const mapper = new Bokeh.LinearColorMapper({ palette: MAP_COLOURS(), low: 0, high: largest(flat), nan_color: "#ffffff" });
  const [height, width] = [errors.length, errors[0].length];
  const centre = (index, side) => index * steps[side] + (steps[side] - 1) / 2;
  const cells = { x: flat.map((_, n) => centre(n % width, 1)), y: flat.map((_, n) => centre(Math.floor(n / width), 0)) };
  const colour = { field: "error", transform: mapper };
  const source = columns({ ...cells, error: flat.map((error) => error ?? NaN) });
  made.rect({ x: field("x"), y: field("y"), width: steps[1], height: steps[0], fill_color: colour, line_color: colour, source });
  const odd = (values) => values.filter((_, n) => flat[n] === null);
  const size = Math.min(8, 160 / Math.max(height, width));
  made.scatter({ x: field("x"), y: field("y"), marker: "x", size, color: "#bb1f1f", source: columns({ x: odd(cells.x), y: odd(cells.y) }) });
  const scale = { width: 8, padding: 4, background_fill_color: null, major_label_text_color: colours.quiet };
  made.add_layout(new Bokeh.ColorBar({ color_mapper: mapper, ticker: new Bokeh.BasicTicker({ desired_num_ticks: 4 }), ...scale }), "right");
  return [made, `The largest absolute error at each place; lighter is worse.${flat.includes(null) ? " × marks NaN or infinity." : ""}`];
}

function startTensors() {
  const canvas = new Canvas(byId("tensors-plots"));
  const first = findings.find(({ plots }) => plots);
  let shown = first;
  let axis = 1;
  let choosing = false;

  const axisChoice = (profiles, profile) => {
    const options = profiles.map((other) => element("option", { value: other.axis }, `axis ${other.axis}`));
    const choice = element("select", { "aria-label": "The channel axis" }, ...options);
    choice.value = profile.axis;
    choice.addEventListener("change", () => {
      [axis, choosing] = [Number(choice.value), true];
      draw();
    });
    return choice;
  };

  const build = (colours) => {
    if (!shown) return [];
    const { plots, stage } = shown;
    const figures = [];
    const add = (name, title, [made, caption], control) => {
      const place = element("div", { role: "img", "aria-label": `${title}. ${caption}` });
      canvas.container.append(element("figure", { "data-plot": name }, element("h3", {}, title, control), place, element("figcaption", {}, caption)));
      figures.push([made, place]);
    };
    const profile = plots.profiles.find((one) => one.axis === axis) ?? plots.profiles[0];
    if (plots.scatter) add("scatter", `Reference against ${RESULTS[stage]}`, scatterPlot(colours, plots, RESULTS[stage]));
    if (plots.histograms) {
      const [made, caption] = histogramPlot(colours, plots.histograms, plots.quantization_range);
      add("histograms", "Values", [made, `Filled: reference. Outline: ${RESULTS[stage]}. ${caption}`]);
    }
    if (profile) add("channels", "Error per channel", profilePlot(colours, profile), axisChoice(plots.profiles, profile));
    if (plots.map) add("map", "Where the error lies", mapPlot(colours, plots));
    if (choosing) canvas.container.querySelector("select")?.focus();
    choosing = false;
    return figures;
  };

  const describe = () => {
    const { operator, finding, scale } = selection;
    const other = finding?.plots ? `Finding ${finding.number} is plotted only for ${finding.operators[0]?.id}.` : "There are plots only for the findings above.";
    const title = shown && `finding ${shown.number}${shown.operators.length ? `, ${shown.operators[0].id}` : ""}`;
    byId("tensors-title").textContent = title ?? (operator ?? scale)?.id ?? `finding ${finding.number}`;
    byId("tensors-facts").textContent = shown?.plots.facts.join(" ") ?? `It has no plots. ${other}`;
    for (const link of document.querySelectorAll("#tensors-choice a")) {
      link.setAttribute("aria-current", Number(link.dataset.finding) === shown?.number);
    }
  };
  const draw = () => window.Bokeh && canvas.draw(build);

  let started = false;
  listeners.push(() => {
    const { operator, finding, scale } = selection;
    const before = shown;
    shown = plotsOf(finding, operator) ? finding : operator || finding || scale ? undefined : first;
    describe();
    if (shown !== before) axis = 1;
    if (shown !== before && started) draw();
  });
  return () => ((started = true), draw());
}
