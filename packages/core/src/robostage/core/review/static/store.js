// What the server has said, and the changes that this tab makes to it.

const UNMARKED = { keep: null, success: null, done_at: null, trim: null, reference: false, precise: [], note: "" };
const UNDO_KEY = `undo ${location.pathname}`;
const POLL_MS = 1000;

export const state = { labels: {}, flags: {}, tasks: {}, notes: [], stale: 0, checked: 0, finished: false };
export const changes = new EventTarget();
const undoable = JSON.parse(sessionStorage.getItem(UNDO_KEY) ?? "[]");
let queue = Promise.resolve();

export const byId = (id) => document.getElementById(id);
export const labelOf = (id) => ({ ...UNMARKED, ...state.labels[id] });

// Children are appended as text or as nodes, and never parsed, so a dataset's words stay words.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function tell(text, isError = false) {
  Object.assign(byId("message"), { textContent: text, className: isError ? "error" : "" });
}

export async function ask(path, change) {
  const sent = change && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(change) };
  const response = await fetch(path, sent).catch(() => null);
  const reply = await response?.json().catch(() => null);
  if (response?.ok && reply) return reply;
  if (response?.status === 500) throw new Error("The server failed. Its terminal has the cause.");
  throw new Error(reply?.error ?? "The server has stopped. Start it again, and open the address that it prints.");
}

function take(reply) {
  if (!reply.version) return;
  Object.assign(state, reply);
  changes.dispatchEvent(new Event("change"));
}

// Changes and polls take turns, so each starts from the answer to the one before.
function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

export async function keepUpToDate() {
  let problem = null;
  for (;;) {
    try {
      await inTurn(async () => take(await ask(`state?since=${state.version}`)));
      if (byId("message").textContent === problem) tell("");
    } catch (error) {
      if (error.message !== problem) tell((problem = error.message), true);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function saving(work) {
  return inTurn(async () => {
    try {
      return await work();
    } catch (error) {
      tell(`Not saved. ${error.message}`, true);
      return null;
    } finally {
      sessionStorage.setItem(UNDO_KEY, JSON.stringify(undoable.slice(-500)));
    }
  });
}

async function send(change) {
  take(await ask(change.path, change));
  undoable.push(change);
  tell("Saved.");
  return change;
}

// `decide` gives the new marks from the episode's label, or nothing.
export function mark(id, decide) {
  return saving(() => {
    const label = labelOf(id);
    const now = decide(label);
    if (!now) return null;
    const before = Object.fromEntries(Object.keys(now).map((name) => [name, label[name]]));
    return send({ path: `episodes/${id}/marks`, id, now, before });
  });
}

export function prefer(pair, side) {
  const now = { better: pair.sides[side].clip, worse: pair.sides[1 - side].clip };
  return saving(() => send({ path: `episodes/${pair.owner}/preference`, pair, now, before: null }));
}

export function undo() {
  return saving(async () => {
    const change = undoable.at(-1);
    if (!change) return tell("There is nothing to undo.");
    undoable.pop(); // also if it is refused, since it would then block all earlier ones
    take(await ask(change.path, { now: change.before, before: change.now }));
    tell("Undone.");
    return change;
  });
}

export function discardStale() {
  return saving(async () => take(await ask("discard-stale", {})));
}
