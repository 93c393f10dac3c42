// Each view fetches what it needs, and returns elements. Text only ever becomes text nodes.

export function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat(9).filter(child => child || child === 0));
  return element;
}

const whole = count => count.toLocaleString("en");
const faint = text => h("span", {className: "faint"}, text);
const aside = text => h("p", {className: "faint"}, text);
const title = text => h("h2", {}, text);
const code = text => h("code", {}, text ?? "");
const link = (query, ...text) => h("a", {href: `#${new URLSearchParams(query)}`}, text);
const clock = ms => ms ? new Date(ms).toLocaleTimeString([], {hour12: false}) : "";
const lastLine = text => (text ?? "").trim().split("\n").at(-1).slice(0, 200);
const amounts = table => Object.entries(table).map(([name, amount]) => `${amount} ${name}`).join(", ");

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function span(seconds) {
  const [unit, scale] = [["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3]].find(([, scale]) => seconds >= scale) ?? ["µs", 1e-6];
  return `${+(seconds / scale).toPrecision(3)} ${unit}`;
}

const STATES = {
  RUNNING_IN_RAY_GET: "waiting in get", PENDING_ARGS_AVAIL: "waiting for arguments", PENDING_ARGS_FETCH: "copying arguments",
  PENDING_NODE_ASSIGNMENT: "waiting for resources", SUBMITTED_TO_WORKER: "queued at a worker",
  PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY: "queued for its actor", PENDING_CREATION: "starting",
};
const TONES = {FINISHED: "good", SUCCEEDED: "good", ALIVE: "good", HEALTHY: "good", RUNNING: "busy", FAILED: "bad",
  UNHEALTHY: "bad", DEPLOY_FAILED: "bad", DEAD: "over", STOPPED: "over", ENDED: "over", INTERRUPTED: "over"};

function state(name, count) {
  const text = STATES[name] ?? name.toLowerCase().replaceAll("_", " ");
  return h("span", {className: `state ${TONES[name] ?? ""}`}, count === undefined ? text : `${whole(count)} ${text}`);
}

function table(columns, rows, ifEmpty) {
  if (!rows.length) return aside(ifEmpty);
  const line = (tag, cells) => h("tr", {}, cells.map(cell => h(tag, {}, cell)));
  return h("div", {className: "scroll"}, h("table", {}, line("th", columns), rows.map(row => line("td", row))));
}

// Overview

function chart(label, samples, key, figure) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg"), path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
  const first = samples[0].time, seconds = samples.at(-1).time - first || 1;
  const points = samples.map(one => `${100 * (one.time - first) / seconds},${100 - 97 * Math.min(one[key], 1)}`);
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", `M-2,110 V${points[0].split(",")[1]} L${points.join(" ")} H102 V110`);
  return h("div", {}, faint(label), h("b", {}, figure ?? `${Math.round(100 * samples.at(-1)[key])}%`), svg);
}

function node({node_id, node_ip, is_head_node, state: name, resources_total: total, resources_available: free, samples, now}) {
  const reserved = ["CPU", "GPU"].filter(kind => total[kind]).map(kind => `${+(total[kind] - (free[kind] ?? 0)).toFixed(2)} of ${total[kind]} ${kind}s`);
  const about = h("div", {}, h("div", {}, `${node_ip}${is_head_node ? " (head)" : ""} `, state(name)), code(node_id),
    name === "ALIVE" && reserved.length > 0 && h("div", {className: "faint"}, `${reserved.join(", ")} reserved`));
  return h("div", {className: "node"}, about, samples?.length > 0 && [
    chart("CPU", samples, "cpu"),
    now.gpus.length > 0 && chart("GPU", samples, "gpu"),
    chart("Memory", samples, "memory", `${size(now.memory_used)} of ${size(now.memory_total)}`),
    chart("Store", samples, "store", `${size(now.store_used)} of ${size(now.store_total)}`),
  ]);
}

const notes = waiting => waiting.map(one => h("p", {className: `note ${one.is_deadlock ? "bad" : ""}`}, one.text));

const functionTable = functions => table(["Function", "Tasks", "Mean time"], functions.map(({func_or_class_name: name, state_counts: counts, seconds}) => {
  const ended = (counts.FINISHED ?? 0) + (counts.FAILED ?? 0);
  const states = Object.entries(counts).map(([one, count], at) => [at > 0 && faint(" · "), link({view: "Tasks", name, state: one}, state(one, count))]);
  return [link({view: "Tasks", name}, name), states, ended && seconds ? span(seconds / ended) : ""];
}), "No task has been submitted.");

async function overview(get) {
  const [nodes, waiting, functions, panels] = await Promise.all(["nodes", "waiting", "functions", "panels"].map(view => get(`dashboard/${view}`)));
  const samples = nodes.find(one => one.samples?.length > 1)?.samples;
  return [
    h("h2", {}, "Nodes ", samples && faint(`over the last ${span(Math.round(samples.at(-1).time - samples[0].time) || 1)}`)), nodes.map(node),
    waiting.length > 0 && [title("Why work has not finished"), notes(waiting)],
    title("Tasks"), functionTable(functions.slice(0, 8)), functions.length > 8 && h("p", {}, link({view: "Tasks", all: 1}, "All functions")),
    panels.map(({title: name, columns, rows}) => [title(name), table(columns, rows.map(row => row.map((cell, at) => columns[at] === "Status" ? state(cell) : cell)), "None.")]),
  ];
}

// Jobs, tasks, actors and memory

const logOf = (get, job) => get(`dashboard/log?${new URLSearchParams(job.submission_id ? {submission: job.submission_id} : {job: job.job_id})}`);

async function jobs(get, query) {
  const rows = await get("dashboard/jobs"), idOf = job => job.submission_id ?? job.job_id;
  const chosen = rows.find(job => idOf(job) === query.job) ?? rows[0];
  const outputs = chosen?.submission_id ? await get(`jobs/${encodeURIComponent(chosen.submission_id)}/outputs`).catch(() => []) : [];
  return [
    title("Jobs"),
    table(["Job", "Status", "Command", "Began", "Took"], rows.slice(0, query.all ? 200 : 10).map(job => [
      link({view: "Jobs", job: idOf(job)}, code(idOf(job))), state(job.status), code(job.entrypoint.slice(0, 300)), clock(job.start_time),
      job.start_time && span(Math.round(((job.end_time ?? Date.now()) - job.start_time) / 1000) || 1),
    ]), "No program has joined this cluster."),
    rows.length > 10 && !query.all && h("p", {}, link({view: "Jobs", all: 1}, "Older jobs")),
    outputs.length > 0 && [title(`Files of ${idOf(chosen)}`), table(["Machine", "Folder"], outputs.map(one => [one.host, code(one.path)]))],
    chosen && [
      title(`${chosen.submission_id ? "Output" : "Workers' output"} of ${idOf(chosen)}`),
      chosen.status === "FAILED" && h("p", {className: "note bad"}, chosen.message?.split("\n")[0]),
      h("pre", {className: "log"}, await logOf(get, chosen).catch(error => error.message) || "Nothing has been written."),
    ],
  ];
}

async function tasks(get, {name = "", state: wanted = "", task, all}) {
  const list = query => get(`dashboard/tasks?${new URLSearchParams(query)}`), isNarrowed = name || wanted;
  const [functions, found] = await Promise.all([get("dashboard/functions"), list(isNarrowed ? {name, state: wanted} : {state: "FAILED"})]);
  const chosen = found.rows.find(row => row.task_id === task) ?? found.rows[0];
  const why = chosen && !chosen.end_time_ms ? await get(`dashboard/waiting?id=${chosen.task_id}`) : [];
  return [
    title("Functions"), functionTable(functions.filter(one => !name || one.func_or_class_name === name).slice(0, all ? 200 : 10)),
    (isNarrowed || (!all && functions.length > 10)) && h("p", {}, link({view: "Tasks", all: 1}, "All functions")),
    chosen && (why.length > 0 || chosen.error_message) && [
      h("h2", {}, `${chosen.name} `, code(chosen.task_id)), notes(why), chosen.error_message && h("pre", {}, chosen.error_message)],
    title(isNarrowed ? "Tasks" : "Latest failures"),
    table(["Task", "Function", "State", "Submitted", "Ran for", "Process", "Error"], found.rows.map(row => [
      link({view: "Tasks", name, state: wanted, task: row.task_id}, code(row.task_id)), row.name,
      [state(row.state), row.attempt_number > 0 && faint(` (retry ${row.attempt_number})`)], clock(row.creation_time_ms),
      row.start_time_ms && span(Math.max(1e-3, ((row.end_time_ms ?? Date.now()) - row.start_time_ms) / 1000)), row.worker_pid, lastLine(row.error_message),
    ]), "None."),
    found.has_more && aside(`These are the first ${found.rows.length}. skate list tasks shows more.`),
    found.dropped > 0 && aside(`${whole(found.dropped)} old tasks are still counted above, but have been dropped from the list.`),
  ];
}

async function actors(get, {actor}) {
  const found = await get("dashboard/actors");
  const chosen = found.rows.find(row => row.actor_id === actor) ?? found.rows.toSorted((a, b) => a.is_detached - b.is_detached || b.num_pending_calls - a.num_pending_calls)[0];
  const about = chosen && (chosen.death_cause ? h("pre", {}, chosen.death_cause) : notes(await get(`dashboard/waiting?id=${chosen.actor_id}`)));
  return [
    chosen && [h("h2", {}, `${chosen.class_name} `, code(chosen.actor_id)), about],
    title("Actors"),
    table(["Class", "Name", "State", "Unfinished calls", "Holds", "Process", "Node", "Restarts"], found.rows.map(row => [
      link({view: "Actors", actor: row.actor_id}, row.class_name), row.name, state(row.state), whole(row.num_pending_calls),
      row.state === "ALIVE" && amounts(row.required_resources), row.pid, code(row.node_id), row.num_restarts,
    ]), "No actor has been made."),
    found.has_more && aside(`These are the first ${found.rows.length}. skate list actors shows more.`),
    found.dropped > 0 && aside(`${whole(found.dropped)} dead actors have been dropped.`),
  ];
}

async function memory(get) {
  const {stores, groups, unlisted} = await get("dashboard/memory");
  return [
    title("What fills the stores"),
    table(["Size", "Objects", "Made by", "Held by"], groups.map(group => [size(group.bytes), whole(group.objects), group.made_by, group.held_by.slice(0, 4).join("; ")]), "The stores are empty."),
    unlisted > 0 && aside(`${size(unlisted)} more is in smaller objects.`),
    title("Stores"),
    table(["Node", "In memory", "On disk", "Objects made there"], stores.map(store => [code(store.node_id), `${size(store.used)} of ${size(store.capacity)}`, size(store.spilled), whole(store.count)])),
  ];
}

// Timeline

const COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8a6fdf", "#e69f00"], ROW = 22, LEFT = 210, MOST_ROWS = 60;

function drawing(runs) {
  const keyOf = run => `${run.node} ${run.pid} ${run.row}`, lanes = new Map(runs.map(run => [keyOf(run), run]));
  const keys = [...lanes.keys()].slice(-MOST_ROWS).sort(), names = [...new Set(runs.map(run => run.name))].sort();
  const first = runs[0].began, seconds = Math.max(...runs.map(run => run.ended)) - first || 1e-6;
  const width = document.querySelector("main").clientWidth - 56, height = ROW * (keys.length + 1) + 4, scale = (width - LEFT - 1) / seconds;
  const canvas = h("canvas", {width: width * devicePixelRatio, height: height * devicePixelRatio}), pen = canvas.getContext("2d");
  const style = getComputedStyle(document.body), x = time => LEFT + (time - first) * scale;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  for (let tick = 0; tick <= 5; tick++) {
    const at = x(first + seconds * tick / 5);
    pen.fillStyle = style.getPropertyValue("--line");
    pen.fillRect(at, 0, 1, height - ROW);
    [pen.fillStyle, pen.textAlign] = [style.getPropertyValue("--faint"), tick === 5 ? "right" : "left"];
    pen.fillText(tick ? span(seconds * tick / 5) : clock(first * 1000), at, height - 6);
  }
  pen.textAlign = "left";
  for (const [at, key] of keys.entries()) {
    const run = lanes.get(key);
    pen.fillText(`${run.is_actors ? run.name.split(".")[0].slice(0, 18) : "Worker"} (pid ${run.pid})`, 0, ROW * at + 15);
  }
  for (const run of runs.filter(run => keys.includes(keyOf(run)))) {
    const top = ROW * keys.indexOf(keyOf(run)) + 2, length = (run.ended - run.loaded) * scale;
    pen.fillStyle = "#aab3c2";
    pen.fillRect(x(run.began), top, (run.loaded - run.began) * scale, ROW - 4);
    pen.fillStyle = run.state === "FAILED" ? "#d1342a" : COLOURS[names.indexOf(run.name) % COLOURS.length];
    pen.fillRect(x(run.loaded), top, Math.max(length - 0.5, run.state === "FAILED" ? 3 : 1), ROW - 4);
    pen.fillStyle = "#fff";
    if (pen.measureText(run.name).width < length - 8) pen.fillText(run.name, x(run.loaded) + 4, top + 13);
  }
  canvas.onmousemove = ({offsetX, offsetY}) => {
    const run = runs.findLast(run => keyOf(run) === keys[Math.floor(offsetY / ROW)] && x(run.began) - 1 <= offsetX && offsetX <= x(run.ended) + 1);
    canvas.title = run ? `${run.name}: queued ${span(Math.max(0, run.began - run.had_copies))}, ran ${span(run.ended - run.loaded)}` : "";
  };
  return canvas;
}

async function timeline(get) {
  const {runs, reading, is_cut} = await get("dashboard/timeline");
  async function save() {
    const href = URL.createObjectURL(new Blob([JSON.stringify(await get("dashboard/trace"))]));
    h("a", {href, download: "timeline.json"}).click();
    URL.revokeObjectURL(href);
  }
  return [
    title(is_cut ? `The latest ${whole(runs.length)} tasks` : "Timeline"), reading.map(line => h("p", {}, line)),
    runs.length > 0 && [
      drawing(runs), aside("Each function has a colour. Grey is loading a function and its arguments, and red a failure."),
      h("button", {onclick: save}, "Save a trace for Perfetto"),
    ],
  ];
}

export const VIEWS = {Overview: overview, Jobs: jobs, Tasks: tasks, Actors: actors, Memory: memory, Timeline: timeline};
