const REWARD = "reward/evaluate_response/avg_total_reward";
const EVALUATION = "eval/avg_reward";
const STEP_TIME = "main_perf/step/total_duration_avg_s";
const VALIDATION = "eval/avg_loss";
const METRICS = [...new Set(runs.flatMap((run) => [...run.curves.metrics.keys()]))].sort();
const FORGES_PREFIX = /^(reward|reward_model|eval|rl_trainer|policy|buffer|dataset|faults|weight_sync|checkpoint|moe|environment|dynamic_sampling|\w+_perf)\//;
const MAX_OWN_CURVES = 3;
const MAX_NAMED_CURVES = 6;
const isLoss = (name) => /[/_]loss$/.test(name) && !name.startsWith("eval/");
// The metrics that an algorithm or a reward has added, with a loss first.
const OWN = METRICS.filter((name) => name.includes("/") && !FORGES_PREFIX.test(name)).sort((a, b) => isLoss(b) - isLoss(a));
// For each run, what shows best whether it learns. The trainer's loss comes last, as that of a policy gradient does not.
const PROGRESS = runs.map((run) => [REWARD, ...OWN, ...METRICS.filter(isLoss)].find((name) => run.curves.metrics.has(name)));
// Of a set's pass@k, that of the largest k. The mean reward stands for pass@1.
const kOf = (name) => Number(name.split("@")[1]);
const PASSES = METRICS.filter((name) => /^eval\/([^/]+\/)?pass@\d+$/.test(name) && kOf(name) > 1)
  .filter((name, _, all) => !all.some((other) => other.split("@")[0] === name.split("@")[0] && kOf(other) > kOf(name)));
const named = (pattern, title, names = METRICS) => names.filter((name) => pattern.test(name)).slice(0, MAX_NAMED_CURVES).map((name) => [name, name.replace(pattern, title)]);
const SETS = named(/^eval\/([^/]+)\/avg_reward$/, "Held-out reward: $1");
const PARTS = named(/^reward\/evaluate_response\/avg_(?!total_reward$)(.+)_reward$/, "Reward $1, unweighted");
const TITLES = new Map([
  [REWARD, "Reward"],
  [EVALUATION, "Held-out reward"],
  [VALIDATION, "Validation loss"],
  ...SETS,
  ...named(/^eval\/(pass@\d+)$/, "Held-out $1", PASSES),
  ...named(/^eval\/([^/]+)\/(pass@\d+)$/, "Held-out $2: $1", PASSES),
  ...named(/^reward\/(?!evaluate_response\/)([^/]+)\/avg_total_reward$/, "Reward on $1"),
  ...(PARTS.length > 1 ? PARTS : []),
  ["policy/generate/avg_tokens_generated", "Response length, in tokens"],
  ["policy/generate/truncated_fraction", "Truncated episodes, as a share"],
  ["reward/evaluate_response/tied_group_fraction", "Zero-variance groups, as a share"],
  ["environment/avg_turns", "Turns in an episode"],
  ["environment/count_tool_errors", "Failed tool calls"],
  ["rl_trainer/kl", "KL to the reference"],
  ["rl_trainer/entropy", "Entropy"],
  ["rl_trainer/gen_kl_error", "KL from sampler to trainer"],
  ["rl_trainer/grad_norm", "Gradient norm"],
]);
const titleOf = (name) => TITLES.get(name) ?? (OWN.includes(name) ? name : "Loss");
const recorded = (names) => [...new Set(names)].filter((name) => METRICS.includes(name));
const HEADLINES = recorded([...PROGRESS, EVALUATION, VALIDATION, ...SETS.slice(0, 2).map(([name]) => name)]);
const CURVES = recorded([...HEADLINES, ...OWN.slice(0, MAX_OWN_CURVES), ...TITLES.keys()]);
const MAX_MATCHES = 24;
const DENSE = 60;
const view = { smoothing: runs.some((run) => run.curves.steps.length > 200) ? 0.8 : 0, filter: "rl_trainer/" };

// An exponential mean without its bias towards 0.
function smoothed(line) {
  let total = 0;
  let weight = 0;
  return line.map(([step, value]) => {
    if (Number.isNaN(value)) return [step, value];
    total = total * view.smoothing + value;
    weight = weight * view.smoothing + 1;
    return [step, total / weight];
  });
}

function drawChart(series, width, smooth, isShare) {
  const [height, left, right, top, bottom] = [138, 50, 16, 10, 22];
  const all = series.flatMap(({ line }) => line);
  const values = all.map(([, value]) => value).filter(Number.isFinite);
  let [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  if (isShare) [low, high] = [0, Math.max(high, 0.1)];
  const margin = high - low > Math.abs(high) * 1e-9 ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const last = Math.max(1, ...series.map(({ run }) => run.curves.steps.at(-1)));
  const x = (step) => left + (step / last) * (width - left - right);
  const y = (value) => height - bottom - ((value - low) / (high - low)) * (height - top - bottom);
  const path = (line) =>
    line.map(([step, value], index) => {
      const joined = index && !Number.isNaN(line[index - 1][1]);
      return Number.isNaN(value) ? "" : `${joined ? "L" : "M"}${x(step).toFixed(1)} ${y(value).toFixed(1)}h0`;
    }).join("");

  const cursor = svg("line.cursor", { y1: top, y2: height - bottom, visibility: "hidden" });
  function onpointermove(event) {
    const pointed = event.clientX - event.currentTarget.getBoundingClientRect().left;
    const nearest = (line, at) => line.reduce((a, b) => (Math.abs(x(b[0]) - at) < Math.abs(x(a[0]) - at) ? b : a));
    const [step] = nearest(all, pointed);
    dress(cursor, [], { x1: x(step), x2: x(step), visibility: "visible" });
    showTip(event, html("span.note", `step ${whole(step)}`), series.map(({ run, line }) => {
      const [own, value] = nearest(line, x(step));
      const elsewhere = own !== step && html("span.note", ` at step ${whole(own)}`);
      return [swatch(run.colour), html("b", figure(value, 5)), runs.length > 1 && ` ${run.name}`, elsewhere];
    }));
  }
  function onpointerleave() {
    hideTip();
    cursor.setAttribute("visibility", "hidden");
  }

  return svg("svg", { onpointermove, onpointerleave },
    ticks(low, high, 4).map((value) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 7, y: y(value) + 4, "text-anchor": "end" }, figure(value, 5)),
    ]),
    ticks(0, last, width / 75, 1).map((step) => svg("text", { x: x(step), y: height - 6, "text-anchor": "middle" },
      step >= 10000 ? `${figure(step / 1000, 5)}k` : whole(step))),
    series.map(({ run: { colour }, line }) => {
      return [
        smooth && svg("path.curve.raw", { colour, d: path(line) }),
        svg("path.curve", { colour, d: path(smooth ? smoothed(line) : line) }),
        line.map(([step, value]) => {
          if (Number.isNaN(value)) return svg("line.mark", { x1: x(step), x2: x(step), y1: 0, y2: top });
          return !smooth && line.length < DENSE && svg("circle.dot", { colour, cx: x(step), cy: y(value), r: 2.5 });
        }),
      ];
    }),
    cursor);
}

function chart(title, name) {
  const series = runs.filter((run) => !run.hidden).map((run) => ({ run, line: points(run, name) })).filter((s) => s.line.length);
  const plot = series.length ? html("div", svg("svg")) : html("div.empty", "Not recorded");
  // Evaluations are far apart, so a smoothed curve of them would lag by many steps.
  const smooth = view.smoothing > 0 && !name.startsWith("eval/");
  if (series.length) whenSized(plot, (width) => fill(plot, drawChart(series, width, smooth, name.endsWith("_fraction") && TITLES.has(name))));
  const latest = series.length === 1 && html("span.note", `last ${figure(series[0].line.at(-1)[1])}`);
  return html("div.card.chart", html("div.row", html("h3", { title: name }, title), latest), plot);
}

function leftOut({ name, curves }) {
  const notes = [];
  if (!curves.steps.length) notes.push("no step has been recorded yet");
  else if (!curves.metrics.size) notes.push("no metrics were recorded, as with FORGE_DISABLE_METRICS=1");
  if (curves.sampled) notes.push(`the curves show ${whole(curves.steps.length)} of ${whole(curves.steps.at(-1) + 1)} steps, so a spike may be missing`);
  if (curves.metrics_left_out) notes.push(`${counted(curves.metrics_left_out, "metric")} left out`);
  return notes.length > 0 && note(`${name}: ${notes.join("; ")}.`);
}

function showCurves() {
  const [main, others, count] = [html("div.charts"), html("div.charts"), html("span.note")];
  function drawOthers() {
    const words = view.filter.toLowerCase().split(/\s+/);
    const matches = METRICS.filter((name) => words.every((word) => name.toLowerCase().includes(word)));
    fill(others, matches.slice(0, MAX_MATCHES).map((name) => chart(name, name)));
    fill(count, `${matches.length} of ${METRICS.length} match`, matches.length > MAX_MATCHES && `; the first ${MAX_MATCHES} are shown`);
  }
  function draw() {
    fill(main, CURVES.map((name) => chart(titleOf(name), name)));
    drawOthers();
  }
  const legend = runs.length > 1 && runs.map((run) => html("label",
    html("input", { type: "checkbox", checked: "", style: { accentColor: run.colour }, onchange(event) {
      run.hidden = !event.target.checked;
      draw();
    } }), run.name));
  const smoothing = html("input", { type: "range", min: 0, max: 0.98, step: 0.02, value: view.smoothing, oninput(event) {
    view.smoothing = Number(event.target.value);
    draw();
  } });
  const filter = html("input", { type: "search", value: view.filter, "aria-label": "Filter metrics", oninput(event) {
    view.filter = event.target.value;
    drawOthers();
  } });
  section("curves", "Curves", [legend, html("label", "Smoothing", smoothing)], runs.map(leftOut), main);
  section("metrics", "All metrics", [count, filter], others);
  draw();
}
