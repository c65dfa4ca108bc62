// A server's status in words and buttons, as the home page and the progress page show it.

const CAUTIOUS = ["give-back", "leave"];
const RESTARTS = ["give-back", "switch", "stop-server"];
const ROLL_CALL_MS = 1000;
const SAVE_PATIENCE_MS = 30000;

const timeLimit = ({ ends_at, warning, now }) =>
  ends_at &&
  warning?.at !== ends_at &&
  `Your server reaches its time limit, and stops, at ${when(ends_at, now)}.`;

function describeUse({ busy, memory_used: used, memory_total: total }) {
  const gigabytes = (bytes) => Number((bytes / 2 ** 30).toFixed(1));
  const memory = total ? `, with ${gigabytes(used)} of ${gigabytes(total)} GB in use` : "";
  return `The GPU is ${Math.round(100 * busy)}% busy${memory}.`;
}

// Asks the server's open JupyterLab tabs to save, and returns the paths that they could not.
async function saveInJupyterLab(server) {
  const path = [USER, server].map(encodeURIComponent).join("/");
  const tabs = new BroadcastChannel(`gpu-spawner-documents:${path}`);
  const unsaved = new Set();
  tabs.onmessage = ({ data }) => data.path && unsaved[data.saved ? "delete" : "add"](data.path);
  tabs.postMessage("save");
  const deadline = Date.now() + SAVE_PATIENCE_MS;
  do await new Promise((resolve) => setTimeout(resolve, ROLL_CALL_MS));
  while (unsaved.size && Date.now() < deadline);
  tabs.close();
  return [...unsaved];
}

// Returns what to tell the user, or null if they thought better of it. `servers` may be stopped.
async function carryOut(servers, { name, url, method, confirm: question }) {
  if (question && !confirm(question)) return null;
  const unsaved = RESTARTS.includes(name) ? (await Promise.all(servers.map(saveInJupyterLab))).flat() : [];
  const loss = `Changes to ${unsaved.join(", ")} could not be saved, and will be lost. Go on anyway?`;
  if (unsaved.length && !confirm(loss)) return null;
  // Only a restart may take long. Anything else must not leave its button dead on a hung network.
  return press({ url, method }, RESTARTS.includes(name) ? null : AbortSignal.timeout(PATIENCE_MS));
}

// The buttons in a status, and the answer to the last press. Give `show` each status, or null.
// `pressed` is awaited after each press, with the action and its answer.
function controls(server, pressed) {
  const answer = element("p", { className: "mb-0 fst-italic", role: "status" });
  const buttons = element("div");
  let shown;

  function button(action) {
    const style = CAUTIOUS.includes(action.name) ? "btn-secondary" : "btn-primary";
    const made = element("button", { className: `btn ${style} mx-1 mt-2` }, action.label);
    made.onclick = async () => {
      made.disabled = true;
      const told = await carryOut([server], action);
      made.disabled = false;
      if (told === null) return;
      await pressed(action, told);
      answer.textContent = told;
    };
    return made;
  }

  function show(status) {
    if (!status) {
      if (!answer.textContent.startsWith(NO_ANSWER)) answer.textContent = NO_ANSWER;
      return;
    }
    if (shown?.state !== status.state || answer.textContent === NO_ANSWER) answer.textContent = "";
    // Replacing a button would take it from under a pointer, or from a keyboard user.
    if (JSON.stringify(shown?.actions) !== JSON.stringify(status.actions)) {
      buttons.replaceChildren(...status.actions.map(button));
    }
    shown = status;
  }

  return { parts: [answer, buttons], show };
}
