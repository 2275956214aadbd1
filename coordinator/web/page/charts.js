// This file draws the charts as SVG. Text only ever becomes text nodes, never markup.

const NODES_SHOWN = 64;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const label = (x, y, anchor, text, kind = "") =>
  shape("text", { x, y, "text-anchor": anchor, class: kind }, text);

const scale = (low, high, from, to) => (value) =>
  from + ((value - low) / (high - low || 1)) * (to - from);

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

export function clock(seconds) {
  const date = new Date(seconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date[today ? "toLocaleTimeString" : "toLocaleString"](undefined, { hourCycle: "h23" });
}

// Returns round numbers from `low` to `high`.
function ticks(low, high, count) {
  const rough = (high - low) / count;
  if (!(rough > 1e-9 * Math.abs(high))) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// `points` are [step, value]. Each change of membership is marked with the job's new size.
export function curve(points, changes) {
  const [width, height, left, top, bottom] = [560, 200, 48, 18, 178];
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const values = points.map(([, value]) => value);
  const [low, high] = [Math.min(0, ...values), Math.max(...values)];
  const x = scale(first, last, left, width - 16);
  const y = scale(low, high, bottom, top);
  const chart = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  for (const value of ticks(low, high, 5)) {
    chart.append(
      shape("line", { class: "grid", x1: left, x2: width - 16, y1: y(value), y2: y(value) }),
      label(left - 6, y(value) + 4, "end", compact.format(value)),
    );
  }
  chart.append(label(0, height - 5, "start", "step"));
  for (const step of ticks(first, last, 7).filter(Number.isInteger)) {
    chart.append(label(x(step), height - 5, "middle", compact.format(step)));
  }
  let labelled = -Infinity;
  for (const change of changes.filter(({ step }) => step >= first && step <= last)) {
    const at = x(change.step);
    const why = shape("title", {}, `step ${change.step}: ${change.reason}`);
    chart.append(shape("line", { class: "change", x1: at, x2: at, y1: top, y2: bottom }, why));
    if (at - labelled < 28) continue;
    chart.append(label(at, top - 6, "middle", `×${change.world_size}`, "size"));
    labelled = at;
  }
  const path = points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`);
  chart.append(shape("polyline", { class: "curve", points: path.join(" ") }));
  return chart;
}

// Draws a row for each node, with a bar for each period in which the node had members.
export function timeline(stints, now) {
  const [width, left, row] = [1160, 150, 22];
  const everyone = [...new Set(stints.map(({ node }) => node))];
  const nodes = everyone.slice(-NODES_SHOWN);
  const start = Math.min(...stints.map(({ from }) => from));
  const end = Math.max(...stints.map(({ to }) => to || now));
  const x = scale(start, end, left, width);
  const height = (nodes.length + 1) * row;
  const chart = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  nodes.forEach((node, index) => {
    const name = node.length > 22 ? `…${node.slice(-21)}` : node;
    chart.append(label(0, index * row + 13, "start", name));
    for (const { from, to, trainers } of stints.filter((stint) => stint.node === node)) {
      const length = Math.max(2, x(to || now) - x(from) - 1);
      const box = { class: "stint", x: x(from), y: index * row, width: length, height: 17, rx: 3 };
      const span = `${node}: ${trainers} from ${clock(from)}${to ? ` to ${clock(to)}` : ""}`;
      chart.append(shape("rect", box, shape("title", {}, span)));
      if (length > 28) chart.append(label(x(from) + 6, index * row + 13, "start", `×${trainers}`, "count"));
    }
  });
  const more = everyone.length - nodes.length;
  chart.append(
    label(0, height - 6, "start", more > 0 ? `and ${more} more` : ""),
    label(left, height - 6, "start", clock(start)),
    label(width, height - 6, "end", clock(end)),
  );
  return chart;
}
