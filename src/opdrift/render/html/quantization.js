// What each scale costs the output: along the model, ranked, by module, and as histograms of the worst.

const MOST_RANKED = 100;
// The chart leaves out what does a ten-thousandth of the worst scale's harm.
const CHARTED_DB = 40;
const OPENED_SHARE = 0.25;

function scalesChart(colours) {
  const worst = Math.max(costliest[0].sqnr, -CHARTED_DB);
  const floor = worst + CHARTED_DB;
  const xRange = range(-0.5, scales.length - 0.5);
  const tap = ({ x }) => {
    const reach = Math.max(0.5, (xRange.end - xRange.start) / 300);
    const hit = costliest.find(({ index }) => Math.abs(index - x) <= reach);
    if (hit) selectScale(hit);
  };
  const made = figure(colours, {
    height: 230,
    x_range: xRange,
    y_range: range(floor, worst - 5),
    x_axis_label: "quantized tensors in running order",
    y_axis_label: "the output's SQNR in dB",
    min_border_left: 100,
    js_event_callbacks: { tap: [{ execute: tap }] },
    tools: [new Bokeh.BoxZoomTool({ dimensions: "width" }), "reset"],
    toolbar_location: "right",
  });
  made.toolbar.logo = null;
  made.xaxes[0].ticker = wholeTicks(10);
  for (const [weight, color] of [[false, colours.accent], [true, colours.warn]]) {
    const own = scales.filter((scale) => scale.weight === weight);
    const source = columns({ x: own.map(({ index }) => index), y: own.map(({ sqnr }) => Math.max(worst, Math.min(sqnr, floor))) });
    made.vbar({ x: field("x"), top: field("y"), bottom: floor, width: Math.min(0.6, scales.length / 40), color, source });
  }
  const named = [];
  for (const { index, id, sqnr } of costliest.slice(0, 8)) {
    if (sqnr > floor || named.some((x) => Math.abs(x - index) < scales.length / 14)) continue;
    named.push(index);
    const along = (index + 0.5) / scales.length;
    const text_align = along < 0.04 ? "left" : along > 0.96 ? "right" : "center";
    // Bokeh would take a plain string between dollar signs for TeX.
    const text = new Bokeh.PlainText({ text: id.slice(0, 30) });
    made.add_layout(new Bokeh.Label({ x: index, y: Math.max(sqnr, worst), y_offset: 3, text, text_align, text_color: colours.text, text_font_size: "12px" }));
  }
  return made;
}

function scaleRow(scale) {
  const { cost, id, kind, bits, range: ends, clipped, module, line } = scale;
  const anchor = (view, text) => element("td", {}, text && element("a", { href: linkToScale(scale, view), tabindex: -1 }, text));
  const row = element(
    "tr",
    {},
    cell(cost, "figure"),
    cell(share(scale.share), "figure"),
    scale.operator ? anchor("operators", id) : anchor(null, id),
    cell(kind),
    cell(String(bits), "figure"),
    cell(ends?.map(brief).join(" to ") ?? "dynamic", "figure"),
    cell(share(clipped), "figure"),
    cell(module, "path"),
    anchor("source", line?.place),
  );
  row.addEventListener("click", ({ target }) => target.closest("a") || selectScale(scale));
  return labelled(row, byId("scales"));
}

// A module is listed by the rest of its path. One that holds only one other is listed together with that.
function moduleViews(children, parent) {
  return (children.get(parent) ?? []).toSorted((a, b) => b[2] - a[2]).map(([path, cost, part]) => {
    while (children.get(path)?.length === 1 && children.get(path)[0][2] === part) path = children.get(path)[0][0];
    const link = element("a", { title: `${path}: select its costliest tensor` }, path.slice(parent && parent.length + 1));
    const worst = costliest.find(({ module }) => inModule(module, path));
    if (worst) link.href = linkToScale(worst);
    const label = [element("span", { class: "figure" }, `${share(part)}, ${cost}`), link];
    const bar = { style: `--share: ${100 * part}%` };
    if (!children.has(path)) return element("p", bar, ...label);
    const view = element("details", {}, element("summary", bar, ...label));
    view.addEventListener("toggle", () => view.append(...moduleViews(children, path)), { once: true });
    view.open = part >= OPENED_SHARE;
    return view;
  });
}

function startQuantization() {
  const body = byId("scales").tBodies[0];
  const rows = new Map(costliest.slice(0, MOST_RANKED).map((scale) => [scale, body.appendChild(scaleRow(scale))]));
  const rest = scales.length - rows.size;
  if (rest) body.append(element("tr", {}, element("td", { colspan: 9, class: "quiet" }, `and ${whole(rest)} more, which the chart selects`)));
  const children = Map.groupBy(data.modules.filter(([path]) => path), ([path]) => path.slice(0, Math.max(0, path.lastIndexOf("."))));
  byId("modules").append(...moduleViews(children, ""));
  if (!children.size) byId("modules").append(element("p", {}, "All tensors are in the model's own forward."));
  arrowKeys(body, "td:nth-child(3) a");
  tabStop(body, body.querySelector("a"));
  let moveCursor = () => {};
  listeners.push(() => {
    const { scale } = selection;
    moveCursor(scale?.index);
    body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    if (!scale) return;
    if (!rows.has(scale)) rows.set(scale, body.appendChild(scaleRow(scale)));
    rows.get(scale).setAttribute("aria-current", true);
    reveal(byId("scales").parentElement, rows.get(scale));
  });
  if (!window.Bokeh || !scales.length) return null;

  const [chart, histograms] = ["scales-chart", "histograms"].map((id) => new Canvas(byId(id)));
  sideKeys(chart.container, scales, () => selection.scale, selectScale);
  const histogram = (colours, scale) => {
    const { low, high, counts } = scale.histogram;
    const [least, most] = scale.range ?? [low, high];
    const x_range = range(...padded(Math.min(low, least), Math.max(high, most)));
    const [made, caption] = histogramPlot(colours, { low, high, expected: counts }, scale.range, { height: 150, x_range, x_axis_label: null });
    const title = element("a", { href: linkToScale(scale) }, scale.id);
    const place = element("div", { role: "img", "aria-label": `The values of ${scale.id}. ${caption}` });
    const about = element("span", { class: "quiet" }, `${scale.kind === "activation" ? "" : `, its ${scale.kind}`}: ${scale.cost}`);
    histograms.container.append(element("figure", {}, element("h3", {}, title, about), place, element("figcaption", {}, caption)));
    return [made, place];
  };
  return async () => {
    await chart.draw((colours) => {
      const made = scalesChart(colours);
      (moveCursor = cursorIn(made, colours))(selection.scale?.index);
      return [[made, chart.container]];
    });
    await histograms.draw((colours) => costliest.filter((scale) => scale.histogram).map((scale) => histogram(colours, scale)));
  };
}
