// Plots recent latencies as SVG. page.py joins this file and page.js into one module.

const SPANS = [60, 120, 300]; // seconds; the time axis uses the shortest that holds every point
const MARGIN = { left: 50, right: 6, top: 8, bottom: 20 };
const LINES = ["longest", "p90", "p50"];
const MAX_TICKS = 6;

function duration(seconds) {
  const [scale, unit] = seconds < 0.09995e-3 ? [1e6, "µs"] : seconds < 0.9995 ? [1e3, "ms"] : [1, "s"];
  return `${Number((scale * seconds).toPrecision(3))} ${unit}`;
}

// Formats seconds since the Unix epoch in the browser's time zone, with the date unless it is today.
function clockTime(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { month: "short", day: "numeric" };
  return date.toLocaleTimeString("en", { ...day, hourCycle: "h23" });
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Returns round ticks for a logarithmic axis, on which a stall does not flatten the usual latencies.
function ticks(min, max) {
  // An exponent of 0.5 stands for a factor of 3, so that a narrow range has ticks at 1, 3, 10 and 30.
  const value = (exponent) => (exponent % 1 ? 3 : 1) * 10 ** Math.floor(exponent);
  for (let step = 0.5; ; step *= 2) {
    const first = Math.floor(Math.log10(min) / step) * step;
    const found = [value(first)];
    do found.push(value(first + found.length * step));
    while (found.at(-1) < max);
    if (found.length <= MAX_TICKS) return found;
  }
}

// Splits the points at intervals without data, because a line across those would invent data.
function runs(points, interval) {
  const found = [];
  for (const [n, point] of points.entries()) {
    if (n && points[n - 1].age - point.age < 1.5 * interval) found.at(-1).push(point);
    else found.push([point]);
  }
  return found;
}

function timeSpan(latencies) {
  const oldest = Math.max(0, ...latencies.map(({ points }) => points[0]?.age ?? 0));
  return SPANS.find((span) => span >= oldest) ?? SPANS.at(-1);
}

function drawPlot(svg, { points, target }, span, status, whenEmpty) {
  const interval = status.slot_seconds;
  const { width, height } = svg.getBoundingClientRect();
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const [top, bottom] = [MARGIN.top, height - MARGIN.bottom];
  const text = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
  if (!points.length) {
    svg.replaceChildren(text(width / 2, height / 2, "middle", whenEmpty));
    return;
  }
  const values = [target, ...points.flatMap((point) => [point.p50, point.longest])].filter(Boolean);
  const levels = ticks(Math.min(...values), Math.max(...values));
  const x = (age) => right - ((right - left) * age) / span;
  const y = (seconds) =>
    bottom - ((bottom - top) * Math.log(seconds / levels[0])) / Math.log(levels.at(-1) / levels[0]);
  const rule = (at, kind) => shape("line", { x1: left, x2: right, y1: y(at), y2: y(at), class: kind });

  const parts = levels.flatMap((level) => [
    rule(level, "grid"),
    text(left - 6, y(level) + 4, "end", duration(level)),
  ]);
  parts.push(
    text(left, height - 3, "start", clockTime(status.time - span)),
    text(x(span / 2), height - 3, "middle", clockTime(status.time - span / 2)),
    text(right, height - 3, "end", clockTime(status.time)),
  );
  if (target) parts.push(rule(target, "target"));
  for (const age of status.recent_losses.map((loss) => status.time - loss.time)) {
    if (age <= span) parts.push(shape("line", { x1: x(age), x2: x(age), y1: top, y2: bottom, class: "loss" }));
  }
  for (const name of LINES) {
    // A point has no percentiles if clients only waited during its interval.
    for (const run of runs(points.filter((point) => point[name]), interval)) {
      const d = `M${run.map((point) => `${x(point.age)},${y(point[name])}`).join("L")}h0`;
      parts.push(shape("path", { d, class: run.length > 1 ? name : `${name} alone` }));
    }
  }
  for (const { age, count, p50, p90, p99, longest } of points) {
    const box = { x: x(age + interval / 2), y: top, width: x(0) - x(interval), height: bottom - top };
    const words = count
      ? `p50 ${duration(p50)}, p90 ${duration(p90)}, p99 ${duration(p99)}, longest ${duration(longest)}, of ${count}`
      : `No token yet, after ${duration(longest)}`;
    parts.push(shape("rect", box, shape("title", {}, words)));
  }
  svg.replaceChildren(...parts);
}
