// What the charts share: BokehJS figures in the page's colours.

// A canvas cannot read the style sheet's variables.
function palette() {
  const probe = document.body.appendChild(element("span", {}));
  const colours = {};
  for (const name of ["card", "text", "quiet", "rule", "accent", "bad", "warn", "good"]) {
    probe.style.color = `var(--${name})`;
    colours[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return colours;
}

const range = (start, end) => new Bokeh.Range1d({ start, end });
const field = (name) => ({ field: name });
const columns = (named) => new Bokeh.ColumnDataSource({ data: named });
const wholeTicks = (most) => new Bokeh.BasicTicker({ min_interval: 1, num_minor_ticks: 0, desired_num_ticks: most });

function figure(colours, options) {
  const made = Bokeh.Plotting.figure({
    sizing_mode: "stretch_width",
    tools: [],
    toolbar_location: null,
    background_fill_color: colours.card,
    border_fill_color: colours.card,
    outline_line_color: colours.rule,
    ...options,
  });
  for (const axis of [...made.xaxes, ...made.yaxes]) {
    axis.setv({
      axis_line_color: colours.rule,
      major_tick_line_color: colours.quiet,
      minor_tick_line_color: null,
      major_label_text_color: colours.quiet,
      axis_label_text_color: colours.quiet,
      axis_label_text_font_style: "normal",
      axis_label_text_font_size: "12px",
    });
  }
  for (const grid of made.xgrids) grid.visible = false;
  for (const grid of made.ygrids) grid.grid_line_color = colours.rule;
  return made;
}

// Marks one item of a chart. The function that it returns moves the mark, or hides it.
function cursorIn(panel, colours) {
  const cursor = new Bokeh.BoxAnnotation({ fill_color: colours.text, fill_alpha: 0.07, line_color: colours.text, line_alpha: 0.5 });
  panel.add_layout(cursor);
  return (x) => cursor.setv({ visible: x !== undefined, left: (x ?? 0) - 0.5, right: (x ?? 0) + 0.5 });
}

function dashed(panel, colours, dimension, location) {
  panel.add_layout(new Bokeh.Span({ location, dimension, line_color: colours.text, line_dash: [5, 4], line_width: 1.5 }));
}

// Lets the browser show what it has, and answer the reader, before the next long task.
const painted = () => new Promise((resume) => requestAnimationFrame(() => setTimeout(resume)));

// Holds the figures of one container. Drawings take turns, and `aria-busy` is false once the last is on screen.
class Canvas {
  views = [];
  turn = Promise.resolve();
  waiting = 0;

  constructor(container) {
    this.container = container;
  }

  // `build` fills the container, and returns pairs of a figure and its place.
  draw(build) {
    this.waiting += 1;
    this.container.setAttribute("aria-busy", true);
    this.turn = this.turn.then(async () => {
      await painted();
      if (--this.waiting) return;
      this.container.style.minHeight = `${this.container.offsetHeight}px`;
      for (const view of this.views) view.remove();
      this.container.replaceChildren();
      this.views = await Promise.all(build(palette()).map(([made, place]) => Bokeh.Plotting.show(made, place)));
      await Promise.all(this.views.map((view) => view.ready));
      this.container.style.minHeight = "";
      this.container.setAttribute("aria-busy", this.waiting > 0);
    }).catch(reportError);
    return this.turn;
  }
}
