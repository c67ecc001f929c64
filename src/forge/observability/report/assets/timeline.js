const ACTIVITIES = {
  training: ["training", "blue"],
  waiting: ["waiting for a batch", "grey"],
  loading: ["waiting for a batch", "grey"],
  rollouts: ["rollouts", "muted"],
  generation: ["generation", "teal"],
  environment: ["environment", "brown"],
  rewards: ["rewards", "orange"],
  reference: ["reference", "purple"],
  teacher: ["teacher", "purple"],
  evaluation: ["evaluation", "pink"],
  weights: ["moving weights", "olive"],
  checkpoint: ["copying a checkpoint", "warn"],
  writing: ["writing a checkpoint", "grey"],
  data: ["prompts", "muted"],
  timer: ["timer", "muted"],
  other: ["other", "grey"],
};
const MAX_ROWS = 3;
const activityColour = (activity) => `var(--${ACTIVITIES[activity][1]})`;

// Where a time of day falls on the timeline, if it does.
function placeOf(time, { launches }) {
  const launch = launches.findLast(({ wall }) => wall <= time);
  return launch && launch.at + Math.min(time - launch.wall, launch.seconds);
}

// The row of each span, so that work for several steps at once does not hide itself.
function rowsOf(spans) {
  const ends = [];
  return new Map(spans.toSorted((a, b) => a[2] - b[2]).map((span) => {
    const free = ends.findIndex((end) => end <= span[2]);
    const row = Math.min(free < 0 ? ends.length : free, MAX_ROWS - 1);
    ends[row] = Math.max(ends[row] ?? 0, span[3]);
    return [span, row];
  }));
}

function drawLanes(run, [from, to], width, zoom) {
  const { lanes, launches } = run.timeline;
  const [left, right, pitch] = [92, 46, 22];
  const rows = lanes.map(({ spans }) => rowsOf(spans));
  const tops = [0];
  for (const own of rows) tops.push(tops.at(-1) + pitch + Math.max(...own.values()) * (pitch - 5));
  const bottom = tops.at(-1);
  const scale = (width - left - right) / (to - from);
  const x = (time) => left + (Math.min(Math.max(time, from), to) - from) * scale;
  const hover = (...lines) => ({ onpointermove: (event) => showTip(event, lines), onpointerleave: hideTip });

  function drawLane({ name }, index) {
    const top = tops[index];
    const shown = [...rows[index]].filter(([[, , start, end]]) => end > from && start < to);
    let [busy, until] = [0, left];
    for (const [[activity, , start, end]] of shown) {
      if (["waiting", "loading"].includes(activity)) continue;
      busy += Math.max(x(end) - Math.max(x(start), until), 0);
      until = Math.max(until, x(end));
    }
    return [
      svg("text.lane", { x: 0, y: top + 15, ...hover(name) }, name.length > 13 ? `…${name.slice(-12)}` : name),
      svg("text", { x: width, y: top + 15, "text-anchor": "end" }, `${Math.round((100 * busy) / (x(to) - left))}%`),
      shown.map(([[activity, step, start, end], row]) => {
        const [y, length] = [top + row * (pitch - 5), x(end) - x(start)];
        const what = activity === "timer" ? name : ACTIVITIES[activity][0];
        const labelled = ["training", "rollouts", "generation", "environment"].includes(activity) && step > 0 && length > 8 + 7 * String(step).length;
        return [
          svg(`rect.span.${activity}.${length < 3 ? "thin" : ""}`, {
            colour: activityColour(activity), x: x(start), y: y + 3, width: Math.max(length, 0.6), height: pitch - 6, rx: 2,
            ...hover(`${what}${step ? `, step ${whole(step)}` : ""}`, duration(end - start)),
          }),
          labelled && svg("text.step", { x: x(start) + 4, y: y + 15 }, step),
        ];
      }),
    ];
  }

  function rule(kind, time, text) {
    return time >= from && time <= to && svg(`line.${kind}`, { x1: x(time), x2: x(time), y1: 0, y2: bottom, ...hover(text) });
  }

  const selection = svg("rect.selection", { y: 0, height: bottom, width: 0 });
  const timeAt = (event) => from + (event.clientX - picture.getBoundingClientRect().left - left) / scale;
  const dragged = (event) => [anchor, timeAt(event)].map((time) => Math.min(Math.max(time, from), to)).sort((a, b) => a - b);
  let anchor = null;
  const [unit, seconds] = to > 4 * 3600 ? ["h", 3600] : to > 600 ? ["min", 60] : ["s", 1];
  const picture = svg("svg", {
    height: bottom + 18,
    onpointerdown(event) {
      anchor = timeAt(event);
      picture.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      if (anchor === null) return;
      const [start, end] = dragged(event);
      dress(selection, [], { x: x(start), width: x(end) - x(start) });
    },
    onpointerup(event) {
      if (anchor === null) return;
      const [start, end] = dragged(event);
      anchor = null;
      selection.setAttribute("width", 0);
      if (x(end) - x(start) > 5 && end - start > 1e-3) zoom([start, end]);
    },
  },
  ticks(from / seconds, to / seconds, Math.max(width / 130, 3)).map((value) => [
    svg("line.grid", { x1: x(value * seconds), x2: x(value * seconds), y1: 0, y2: bottom }),
    x(value * seconds) < width - right - 8 && svg("text", { x: x(value * seconds), y: bottom + 14, "text-anchor": "middle" }, `${figure(value, 8)} ${unit}`),
  ]),
  svg("text", { x: width, y: bottom + 14, "text-anchor": "end" }, "busy"),
  lanes.map(drawLane),
  launches.slice(1).map(({ at, wall }) => rule("cursor", at, `resumed ${clock(wall)}`)),
  run.faults.filter(({ kind }) => kind === "failed").map(({ time, text }) => rule("mark", placeOf(time, run.timeline), text.slice(0, 200))),
  selection);
  return picture;
}

function showTimeline(run) {
  const { lanes, seconds, shares, bottleneck, advice, cut, launches } = run.timeline;
  if (!lanes.length) {
    return section("timeline", "Timeline", [], html("div.card", note("No timers were recorded: they are off, or the run has not got that far.")));
  }
  const plot = html("div.lanes");
  const reset = html("button", { type: "button", hidden: "", onclick: () => zoom([0, seconds]) }, "Show all");
  let range = [0, seconds];
  function zoom(chosen) {
    range = chosen;
    reset.hidden = range[1] - range[0] >= seconds;
    hideTip();
    fill(plot, drawLanes(run, range, plot.clientWidth, zoom));
  }
  const parts = Object.entries(shares).filter(([, share]) => share >= 0.005);
  section("timeline", "Timeline", [html("span.note", "Drag to zoom"), reset], html("div.card.stack",
    bottleneck ? html("p.bottleneck", bottleneck) : note("No step has been trained yet, so there is no bottleneck to name."),
    advice.length > 0 && html("ul.advice", advice.map((text) => html("li", text))),
    bottleneck && [
      html("div.shares", parts.map(([cause, share]) => html("span", { colour: activityColour(cause), style: { flex: share } }))),
      html("div.row.note", "The trainer's time:", parts.map(([cause, share]) =>
        html("span", swatch(activityColour(cause)), `${ACTIVITIES[cause][0]} ${Math.round(share * 100)}%`))),
    ],
    whenSized(plot, () => zoom(range)),
    lanes.some(({ name }) => name === "environment") && note("A bar lasts while any episode of its step is at that stage, so the lanes overlap; the shares above allow for that."),
    cut && note(`The timeline and the bottleneck cover only the latest ${duration(seconds)} of the run.`),
    launches.length > 1 && note("A dashed line marks a resume; the time between the two commands is left out.")));
}
