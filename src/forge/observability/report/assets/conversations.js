// A turn is [role, the tool that answers, parts], and a part is [kind, text].
const holds = (turns, sought) => !sought || turns.some(([, name, parts]) => [name, ...parts.map(([, text]) => text)].some((text) => text.toLowerCase().includes(sought)));
const excerpt = (turn) => (turn?.[2].at(-1)?.[1] ?? "").slice(0, 200);

function drawPart([kind, text]) {
  if (kind === "gap") return html("p.gap.note", text);
  return html(`pre.${kind}`, kind !== "text" && html("span.label", kind), text || html("i.note", "empty"));
}

function drawTurns(turns, sampled) {
  return turns.map(([role, name, parts], index) => {
    const unsampled = !sampled || (role && role !== "assistant");
    const shown = parts.length ? parts : [["text", ""]];
    return [
      sampled && role === "system" && index > 0 && turns[index - 1][0] !== "system" && html("p.gap.note", "a new system message"),
      html(`div.turn.${role ? "spoken" : ""}.${unsampled ? "unsampled" : ""}`,
        role ? html("div.note.role", role, name ? html("div.name", name) : null) : null, html("div.parts", shown.map(drawPart))),
    ];
  });
}

// One of several turns folds to a line with its last reply.
function drawConversation(turns, open) {
  if (turns.length < 2) return drawTurns(turns, true);
  const replies = turns.filter(([role]) => role === "assistant");
  const parts = turns.flatMap(([, , own]) => own.map(([kind]) => kind));
  const calls = parts.filter((kind) => kind === "call").length;
  const counts = [counted(replies.length, "turn"), calls > 0 && `, ${counted(calls, "call")}`, parts.includes("gap") && " shown"];
  return html("details.conversation", open ? { open: "" } : {},
    html("summary", html("span.note", counts), " ", html("span.last", excerpt(replies.at(-1)))), drawTurns(turns, true));
}
