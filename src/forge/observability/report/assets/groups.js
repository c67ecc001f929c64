const rewardsOf = (group) => group.episodes.map(({ reward }) => reward).filter((reward) => reward !== null);
const spreadOf = (group) => (rewardsOf(group).length ? Math.max(...rewardsOf(group)) - Math.min(...rewardsOf(group)) : 0);
const ORDERS = [
  ["as sampled", () => 0],
  ["lowest reward", (group) => mean(rewardsOf(group)) ?? -Number.MAX_VALUE],
  ["highest reward", (group) => -(mean(rewardsOf(group)) ?? -Number.MAX_VALUE)],
  ["widest spread", (group) => -spreadOf(group)],
];

function drawImages(images, thumbnails) {
  return images.length > 0 && html("div.row.images", images.map(([digest, title]) =>
    thumbnails[digest] ? html("img", { src: `data:image/jpeg;base64,${thumbnails[digest]}`, alt: title, title }) : html("span.pill", `image, ${title}`)));
}

function drawEpisode(episode, { largest, scored, trained, drawOwnImages }, open) {
  const { reward, rewards, advantage, samples, tokens, logprob, versions } = episode;
  const width = (50 * Math.abs(advantage)) / (largest || 1);
  const bar = html("span", { style: { left: `${advantage < 0 ? 50 - width : 50}%`, width: `${width}%` } });
  const facts = [
    logprob !== null && `mean log-prob ${figure(logprob)}`,
    versions && `sampled by version ${[...new Set(versions)].join(" to ")}`,
  ];
  return html("tr.episode",
    scored && html("td.tight",
      reward === null ? html("span.pill.warn", "no reward") : html("b", figure(reward, 4)),
      episode.failed && [" ", html("span.pill.bad", { title: "A reward or the environment failed" }, "failed")],
      rewards.map(([name, value]) => html("div.part.note", html("span", { title: name }, name), html("span", figure(value, 4))))),
    trained && html(`td.tight.${advantage > 0 ? "good" : advantage < 0 ? "bad" : "note"}`,
      advantage > 0 && "+", figure(advantage), html("span.advantage", bar)),
    html("td.response", drawOwnImages(episode), drawConversation(episode.turns, open)),
    html("td.tight.note", { title: facts.filter(Boolean).join(", ") },
      html("span.tokens", whole(tokens)), episode.truncated && [" ", html("span.pill.warn", "truncated")],
      samples !== 1 && html("div", samples ? `in ${counted(samples, "sample")}` : "no sample")));
}

// The best conversation is open at first; or, in a search, those that match.
function drawGroup(group, scored, trained, sought, thumbnails) {
  const largest = Math.max(...group.episodes.map(({ advantage }) => Math.abs(advantage)));
  const ranked = group.episodes.toSorted((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  // An image that every episode has seen is shown once, with the prompt.
  const isShared = ([digest]) => group.episodes.every(({ images, samples }) => !samples || images.some(([own]) => own === digest));
  const drawOwnImages = ({ images }) => drawImages(images.filter((image) => !isShared(image)), thumbnails);
  return [
    drawImages(group.episodes.find(({ samples }) => samples)?.images.filter(isShared) ?? [], thumbnails),
    html("div.prompt", drawTurns([
      ...group.prompt.map(([role, name, parts]) => [role || (parts[0][0] === "gap" ? "" : "prompt"), name, parts]),
      ...(group.target === null ? [] : [["target", "", [["text", group.target]]]]),
    ], false)),
    table([scored && "Reward", trained && "Advantage", "Response", "Tokens"].filter(Boolean),
      ranked.map((episode, index) => drawEpisode(episode, { largest, scored, trained, drawOwnImages }, sought ? holds(episode.turns, sought) : !index))),
    trained && !largest && !group.cut && note("Every advantage is 0, so this group's rewards teach nothing."),
    group.cut && note("This group is too large for the page: these are its first episodes."),
  ];
}

function showGroups(run) {
  const steps = Object.entries(run.samples).flatMap(([kind, own]) => own.steps.map((step) => ({ ...step, trained: kind === "rollouts" })));
  if (!steps.length) return section("groups", "Groups", [], html("div.card", note("No episodes have been written: the run samples none, or has not got that far.")));

  const rewards = steps.flatMap((step) => step.groups.flatMap(rewardsOf));
  // A run may have no rewards, as in distillation. One whose rewards all failed has their metrics.
  const scored = rewards.length > 0 || [...run.curves.metrics.keys()].some((name) => name.startsWith("reward/"));
  const [low, high] = [Math.min(0, ...rewards), Math.max(...rewards)];
  const shade = (reward) =>
    reward === null ? "var(--warn)" : `color-mix(in srgb, var(--good) ${(100 * (reward - low)) / (high - low || 1)}%, var(--grey))`;
  const chosen = { step: Math.max(steps.findLastIndex((step) => step.trained), 0), order: 0, text: "" };
  const [list, detail, left] = [html("div.card.list"), html("div.card.stack.group"), note()];

  function draw() {
    const { groups, trained, more, thumbnails } = steps[chosen.step];
    const key = ORDERS[chosen.order][1];
    const matches = groups.filter((group) => [group.prompt, ...group.episodes.map(({ turns }) => turns)].some((turns) => holds(turns, chosen.text)));
    const buttons = matches.toSorted((a, b) => key(a) - key(b)).map((group) => {
      function onclick(event) {
        for (const button of buttons) button.setAttribute("aria-pressed", button === event.currentTarget);
        fill(detail, drawGroup(group, scored, scored && trained, chosen.text, thumbnails));
      }
      return html("button", { type: "button", onclick },
        html("span.line", excerpt(group.prompt.at(-1))),
        scored && html("span.row", group.episodes.map(({ reward }) => swatch(shade(reward))), html("span.note", figure(mean(rewardsOf(group))))));
    });
    fill(list, buttons.length ? buttons : html("p.note.empty", "No group of this step matches."));
    detail.hidden = !buttons.length;
    buttons[0]?.click();
    const shown = (kind, noun) => `${whole(new Set(run.samples[kind].steps.map(({ step }) => step)).size)} of ${counted(run.samples[kind].total, noun)}`;
    fill(left, `The page holds ${shown("rollouts", "training step")}`, run.samples.eval.total > 0 && ` and ${shown("eval", "evaluation")}`,
      more ? `, and of this one the first ${counted(groups.length, "group")}.` : ".");
  }

  const set = (name) => (value) => {
    chosen[name] = value;
    draw();
  };
  section("groups", "Groups", [
    choice("Step", steps.map(({ step, trained, set: name }) => `${whole(step)}${trained ? "" : ` (held-out${name ? `: ${name}` : ""})`}`), set("step"), chosen.step),
    scored && choice("Order", ORDERS.map(([name]) => name), set("order")),
    html("input", { type: "search", placeholder: "Find text", oninput: (event) => set("text")(event.target.value.toLowerCase()) }),
  ], html("div.browser", list, detail), left);
  draw();
}
