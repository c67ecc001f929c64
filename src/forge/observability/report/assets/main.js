const FAULT_COUNTS = [
  [/^faults\/count_skipped_steps$/, "skipped step", "The loss or the gradient was not finite"],
  [/^reward\/evaluate_response\/count_errors$/, "reward error", "A reward raised or crashed"],
  [/^reward\/evaluate_response\/count_timeouts$/, "reward timeout", "A reward ran past its time limit"],
  [/^environment\/count_errors$/, "environment error", "An environment or an agent raised, crashed or timed out"],
  [/^eval\/([^/]+\/)?reward\/evaluate_response\/count_errors$/, "held-out reward error", "A reward raised or crashed"],
  [/^eval\/([^/]+\/)?reward\/evaluate_response\/count_timeouts$/, "held-out reward timeout", "A reward ran past its time limit"],
  [/^eval\/([^/]+\/)?environment\/count_errors$/, "held-out environment error", "An environment or an agent raised, crashed or timed out"],
  [/^faults\/count_failed_checkpoints$/, "failed checkpoint", "It could not be saved"],
];
const MAX_LISTED_STEPS = 12;

function faultCounts(run) {
  return FAULT_COUNTS.map(([pattern, noun, cause]) => {
    const hits = METRICS.filter((name) => pattern.test(name)).flatMap((name) => points(run, name)).filter(([, count]) => count > 0);
    const steps = [...new Set(hits.map(([step]) => step))].sort((a, b) => a - b);
    return { noun, cause, steps, total: hits.reduce((sum, [, count]) => sum + count, 0) };
  }).filter(({ total }) => total);
}

function statePill({ state }) {
  return html(`span.pill.${state === "finished" ? "good" : state === "failed" ? "bad" : "warn"}`, state);
}

function errorCard(run) {
  const title = `${run.name} ${run.state} after step ${whole(run.step)}`;
  return run.error ? html("div.card.stack.error", html("h3", title), html("pre", run.error)) : null;
}

function headlines(run) {
  const values = (name) => points(run, name).map(([, value]) => value);
  const change = (name) => {
    const own = values(name);
    return own.length > 1 ? `${figure(own[0])} → ${figure(own.at(-1))}` : figure(own[0] ?? null);
  };
  const seconds = mean(values(STEP_TIME).filter(Number.isFinite));
  const faults = run.faults.filter(({ kind }) => kind !== "restarted").length + faultCounts(run).reduce((sum, { total }) => sum + total, 0);
  const partial = run.curves.sampled || run.events_cut || !run.curves.metrics.size;
  return [
    ["Steps", `${whole(run.step)}${run.settings.steps ? ` of ${whole(Number(run.settings.steps))}` : ""}`],
    ...HEADLINES.map((name) => [`${titleOf(name)}, first to last`, change(name)]),
    ...recorded([STEP_TIME]).map(() => ["Mean step", seconds === null ? "–" : duration(seconds)]),
    ["Faults", html("a", { href: "#faults" }, `${whole(faults)}${partial ? " seen" : ""}`,
      run.warnings.length > 0 && html("span.warn", `, ${counted(run.warnings.length, "warning")}`))],
  ];
}

function showOverview() {
  const [first] = runs;
  const content = runs.length === 1 ? [
    html("div.row", html("h1", first.name), statePill(first), html("span.note", first.settings.model)),
    html("div.tiles", headlines(first).map(([label, value]) => html("div.card", html("span.note", label), html("b", value)))),
  ] : [
    html("h1", `${runs.length} runs`),
    html("div.card", table(["Run", "State", ...headlines(first).map(([label]) => label)], runs.map((run) => html("tr",
      html("td", swatch(run.colour), html("b", run.name)), html("td", statePill(run)), headlines(run).map(([, value]) => html("td", value)))))),
  ];
  fill(document.getElementById("overview"), html("div.stack", content, runs.map(errorCard)));
}

function showFaults(run) {
  const row = (tone, kind, where, text) => html("tr", html("td.tight", html(`span.pill.${tone}`, kind)), html("td", text), html("td.tight.note", where));
  const events = [...run.faults, ...run.warnings.map((warning) => ({ ...warning, kind: "warning" }))];
  const rows = [
    run.error && row(run.state === "failed" ? "bad" : "warn", `run ${run.state}`, `step ${whole(run.step)}`, html("pre", run.error)),
    ...faultCounts(run).map(({ noun, cause, steps, total }) => {
      const more = steps.length > MAX_LISTED_STEPS ? ` and ${whole(steps.length - MAX_LISTED_STEPS)} more` : "";
      return row("warn", counted(total, noun), "", `${cause}, at step ${steps.slice(0, MAX_LISTED_STEPS).join(", ")}${more}.`);
    }),
    ...events.sort((a, b) => a.time - b.time).map(({ kind, step, time, text }) =>
      row(kind === "restarted" ? "good" : kind === "failed" ? "bad" : "warn", kind, [step !== null && `step ${whole(step)}, `, clock(time)], html("pre", text))),
  ].filter(Boolean);
  section("faults", "Faults", [],
    html("div.card.scroll", rows.length ? html("table.events", html("tbody", rows)) : note("No faults or warnings were recorded.")),
    run.curves.sampled && note("Skipped steps and reward failures are counted only in the steps that the curves show; forge check reads every step."),
    run.events_cut && note("Only the latest events are shown; faults.jsonl and warnings.jsonl have them all."));
}

function showSettings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = keys.filter((key) => runs.some((run) => run.settings[key] !== runs[0].settings[key]));
  const settings = (chosen) => table(["Key", ...runs.map((run) => run.name)], chosen.map((key) =>
    html("tr", html("td", html("pre", key)), runs.map((run) => html("td", html("pre", run.settings[key] ?? "–"))))));
  section("settings", "Settings", [],
    differing.length > 0 && html("div.card.scroll", html("h3", "What differs"), settings(differing)),
    html("details.card", html("summary", "All settings, but those that may hold credentials"), settings(keys)));
}

function showRun(index) {
  for (const show of [showTimeline, showFaults, showGroups]) show(runs[index]);
  if (runs.length === 1) return;
  for (const id of ["timeline", "faults", "groups"]) {
    document.querySelector(`#${id} h2`).append(html("span.note", " of ", swatch(runs[index].colour), runs[index].name));
  }
}

document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const dark = root.className ? root.className === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.className = dark ? "light" : "dark";
});
document.title = visible(`${runs.map((run) => run.name).join(", ")} · Forge report`);
if (runs.length > 1) fill(document.getElementById("picker"), choice("Details of", runs.map((run) => run.name), showRun));
fill(document.getElementById("written"), `Written ${clock(report.written)}. For a run that is still going, run forge report again to see more.`);
showOverview();
showCurves();
showRun(0);
showSettings();
