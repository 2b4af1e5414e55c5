// Polls status.json and shows it. All data is inserted as text, never as markup.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const GOOD_SHARE = 0.9; // A target that is met less often is marked, as in the alerts.
const ROLES = ["prefill", "decode", "unified"];
const STATES = {
  serving: ["Serving", "good"],
  degraded: ["Degraded", "warn"],
  no_workers: ["Waiting for workers", "bad"],
  shutting_down: ["Draining", "warn"],
};
const PLOTS = {
  ttft: "No request in the last 5 minutes",
  transfer: "No KV was moved in the last 5 minutes",
  itl: "No stream in the last 5 minutes",
};
const LANES = { rdma: "RDMA", cuda_ipc: "CUDA IPC", shared_memory: "shared memory", tcp: "TCP" };
const MISSES = {
  missed_ttft: "began late", missed_itl: "streamed slowly", missed_both: "missed both", failed: "failed",
};

let lastStatus = null;

const $ = (selector) => document.querySelector(selector);
const integer = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const percent = (part, all) => (all ? `${Math.round((100 * part) / all)}%` : "–");
// This rounds down, so that 100% means that nothing missed.
const percentMet = (met, all) => (all ? `${Math.floor((1000 * met) / all) / 10}%` : "–");
const markMet = (met, all) => (met < GOOD_SHARE * all ? "bad" : "");
const plural = (n, noun) => `${integer(n)} ${noun}${n === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((a, b) => a + b, 0);

function bytes(count) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Replaces only the children that have changed, so that the user's text selection survives.
function update(parent, children) {
  for (const [n, child] of children.entries()) {
    const old = parent.children[n];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) continue;
    else if (child.tagName === "TR") update(old, [...child.children]);
    else old.replaceWith(child);
  }
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

function setText(selector, words) {
  if ($(selector).textContent !== words) $(selector).textContent = words;
}

function showState(words, kind) {
  setText("#state", words);
  $("#state").className = kind;
}

function showTiles({ active_requests, workers, workers_lost, totals, goodput }, minute) {
  const tile = (name, value, note, mark = "") =>
    element("div", "card", element("dt", "", name),
      element("dd", "", element("b", mark, value), element("small", "", note)));
  const ready = workers.filter((worker) => worker.state === "ready");
  const roles = ROLES.map((role) => [ready.filter((worker) => worker.role === role).length, role]);
  const lanes = Object.entries(totals.lane_bytes).filter(([, moved]) => moved);
  const { answers, errors, prompt_tokens, cached_tokens, generation_tokens, migrations } = totals;
  const ended = sum(Object.values(goodput));
  const misses = Object.keys(MISSES).filter((result) => goodput[result])
    .map((result) => `${integer(goodput[result])} ${MISSES[result]}`);
  const computed = totals.computed_prompt_tokens;
  const onDecode = computed.decode ? `\nDecode computed ${percent(computed.decode, sum(Object.values(computed)))} of the rest` : "";
  update($("#tiles"), [
    tile("Met both targets", percentMet(goodput.met, ended),
      [`${minute}: ${plural(ended, "request")}`, ...misses].join("\n"), markMet(goodput.met, ended)),
    tile("Workers ready", integer(ready.length),
      roles.filter(([n]) => n).map((pair) => pair.join(" ")).join(", ") || "none"),
    tile("Open requests", integer(active_requests), `${short(answers)} ended\n${plural(errors, "error")}`),
    tile("Tokens generated", short(generation_tokens), `${short(prompt_tokens)} in prompts`),
    tile("Cache hits", percent(cached_tokens, prompt_tokens), `of prompt tokens${onDecode}`),
    tile("KV moved", bytes(sum(lanes.map(([, moved]) => moved))),
      lanes.length ? `over ${lanes.map(([kind]) => LANES[kind] ?? kind).join(", ")}` : "no handoff yet"),
    tile("Failovers", integer(migrations), `${plural(workers_lost, "worker")} lost`),
  ]);
}

function showPlots(status, minute) {
  const span = timeSpan(Object.keys(PLOTS).map((name) => status[name]));
  for (const [name, whenEmpty] of Object.entries(PLOTS)) {
    const { last_minute: lastMinute, target } = status[name];
    const { count = 0, misses = 0 } = lastMinute ?? {};
    const figure = (kind, label, words, mark = "") => element("li", kind, `${label} `, element("b", mark, words));
    const latency = (line) => figure(line, line, lastMinute?.[line] ? duration(lastMinute[line]) : "–");
    update($(`#${name} .aims`), target ? [figure("aim", "target", duration(target))] : []);
    update($(`#${name} .period`), [
      element("li", "", minute),
      target && figure("met", "Met the target:", percentMet(count - misses, count), markMet(count - misses, count)),
    ].filter(Boolean));
    update($(`#${name} .lately`), [latency("p50"), latency("p90"), latency("longest")]);
    drawPlot($(`#${name} svg`), status[name], span, status, whenEmpty);
  }
}

// Fills a table. A column is a heading, a class, and a function from a row to its cell's content.
function showTable(table, columns, rows) {
  const cell = (row, [name, kind, content]) => {
    const node = element("td", kind, ...content(row));
    node.dataset.label = name; // A narrow screen shows this in place of the table's heading.
    return node;
  };
  update(table.tHead, [element("tr", "", ...columns.map(([name, kind]) => element("th", kind, name)))]);
  update(table.tBodies[0], rows.map((row) => element("tr", "", ...columns.map((column) => cell(row, column)))));
  table.hidden = !rows.length;
}

const NAME_COLUMNS = [
  ["Worker", "name", (w) => [w.id, element("small", "", w.address)]],
  ["Role", "", (w) => [element("span", `badge ${w.role}`, w.role)]],
];

function stepCost({ role, step_cost: cost }, itlTarget) {
  if (!cost) return ["–"];
  const isTooSlow = role !== "prefill" && cost.per_step > itlTarget;
  return [
    element("span", isTooSlow ? "bad" : "", duration(cost.per_step)),
    element("small", "", `+ ${duration(cost.per_token)} a token`),
  ];
}

function drafter({ speculative_algorithm: algorithm, work }) {
  if (!algorithm) return ["–"];
  const length = work.decode_tokens ? `${(1 + work.accepted_tokens / work.decode_tokens).toFixed(2)} tokens a step` : "";
  return [algorithm, element("small", "", length)];
}

function pool({ total, in_use = 0, cached = 0 }, unit) {
  if (!total) return ["–"];
  const share = (kind, amount) => {
    const node = element("span", kind);
    node.style.width = `${(100 * amount) / total}%`;
    return node;
  };
  const bar = element("div", "bar", share("in-use", in_use), share("cached", cached));
  bar.title = `${integer(in_use)} in use and ${integer(cached)} cached, of ${integer(total)}`;
  return [bar, element("small", "", `${percent(in_use + cached, total)} of ${short(total)} ${unit}`)];
}

function showWorkers({ workers, itl }) {
  const anyHas = (name) => workers.some((worker) => worker[name].total);
  const columns = [
    ...NAME_COLUMNS,
    ["State", "state", (w) => [element("span", w.state, w.state), element("small", "", w.reason ?? "")]],
    ["Engine", "wide", (w) => [`TP ${w.tp}${w.dp > 1 ? `, DP ${w.dp}` : ""}${w.ep > 1 ? `, EP ${w.ep}` : ""}, ${w.dtype}, ${w.transport}`, element("small", "", w.backend)]],
    ["Step", "", (w) => stepCost(w, itl.target)],
    workers.some((w) => w.speculative_algorithm) && ["Drafter", "", drafter],
    ["Running", "number", (w) => [integer(w.running)]],
    ["Queued", "number", (w) => [integer(w.queued)]],
    ["KV pool", "pool", (w) => pool(w.kv_tokens, "tokens")],
    anyHas("host_kv_tokens") && ["Host tier", "pool", (w) => pool(w.host_kv_tokens, "tokens")],
    anyHas("hot_buffers") && ["HiSparse", "pool", (w) => pool(w.hot_buffers, "hot buffers")],
  ].filter(Boolean);
  const ordered = [...workers].sort(
    (a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role) || a.id.localeCompare(b.id));
  showTable($("#workers table"), columns, ordered);
  $("#no-workers").hidden = workers.length > 0;
}

function showLosses({ recent_losses: losses }) {
  const columns = [
    ...NAME_COLUMNS,
    ["Lost at", "", (loss) => [clockTime(loss.time), element("small", "", loss.has_rejoined ? "has rejoined" : "")]],
    ["Requests on it", "number", (loss) => [integer(loss.num_requests)]],
    ["Reason", "wide reason", (loss) => [loss.reason]],
  ];
  showTable($("#losses table"), columns, losses);
  $("#losses").hidden = !losses.length;
}

// Shows a status. It is stale if the router has not answered since, and its figures then say so.
function show(status, isStale) {
  const time = clockTime(status.time);
  const minute = isStale ? `Minute to ${time}` : "Last minute";
  $("#login").hidden = true;
  $("main").hidden = false;
  $("main").className = isStale ? "stale" : "";
  document.title = `Baton: ${status.model}`;
  setText("#model", status.model);
  setText("#version", status.version ? `v${status.version}` : "");
  showState(...(isStale ? [`No answer since ${time}`, "bad"] : STATES[status.state]));
  update($("#warnings"), status.warnings.map((warning) => element("li", "", warning)));
  showTiles(status, minute);
  showPlots(status, minute);
  showWorkers(status);
  showLosses(status);
}

function askForKey(wasWrong) {
  sessionStorage.removeItem("baton-key");
  lastStatus = null;
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#refusal").textContent = wasWrong ? "That is not the key." : "";
  showState("Locked", "");
  $("#key").focus();
}

async function poll() {
  const key = sessionStorage.getItem("baton-key");
  if (key && /[^ -~]/.test(key)) return askForKey(true); // It is not valid in an HTTP header.
  try {
    if (!document.hidden) {
      const headers = key ? { Authorization: `Bearer ${key}` } : {};
      const response = await fetch("status.json", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (response.status === 401) return askForKey(Boolean(key));
      if (!response.ok) throw new Error(`status.json: ${response.status}`);
      const status = await response.json();
      show(status, false);
      lastStatus = status;
    }
  } catch (error) {
    console.warn(error);
    if (lastStatus) show(lastStatus, true);
    else showState("The router does not answer", "bad");
  }
  setTimeout(poll, POLL_MS);
}

for (const name of Object.keys(PLOTS)) {
  const label = `${$(`#${name} h2`).textContent}, over the last minutes`;
  $(`#${name}`).append(...["aims", "period", "lately"].map((kind) => element("ul", `legend ${kind}`)),
    shape("svg", { role: "img", "aria-label": label }));
}
$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("baton-key", $("#key").value.trim());
  $("#key").value = "";
  $("#login").hidden = true;
  poll();
});
poll();
