// The progress page. The hub's events give its message, and the status gives all the rest.

const HEADINGS = { waiting: "You are waiting in line.", stopping: "Your server is stopping." };

const [message, bar, log, details] = ["message", "bar", "log", "details"].map(
  (part) => document.getElementById(`progress-${part}`) ?? element("div"),
);
const [heading, promise] = message.parentNode?.querySelectorAll(":scope > p:not([id])") ?? [];
const asMade = heading?.textContent;
const notices = element("div", { id: "gpu-notices", className: "alert alert-info", hidden: true });
const again = element("a", { className: "btn btn-primary mt-2", hidden: true }, "Start again");
again.href = location.pathname.replace("/spawn-pending/", "/spawn/");
const notify = notifyButton();
const actions = controls(SERVER, async ({ name, confirm }, told) => {
  if (name === "leave" && !confirm && !told) location.assign(`${window.jhdata.base_url}home`);
  else await refresh();
});
message.after(element("div", { className: "mb-3" }, notices, ...actions.parts, again, notify));

let clockOffset = 0;
let outOfTouch = false; // whether the hub's stream of events may have ended
let wasOver = false;

function localiseTimes() {
  for (const time of document.querySelectorAll("#progress-message time, #progress-log time")) {
    const words = when(Date.parse(time.dateTime) / 1000, Date.now() / 1000 + clockOffset);
    if (time.textContent !== words) time.textContent = words;
  }
}

// The hub shows any start that has ended as a failure, even one that somebody chose to end.
const wasCancelled = () => message.textContent === "Spawn cancelled";

function showProgress(wanted) {
  for (const part of [message, bar.parentNode, details]) if (part) part.hidden = !wanted;
}

function show(status) {
  actions.show(status);
  outOfTouch ||= !status;
  if (!status) return;
  const { state, place } = status;
  const over = !isActive(status);
  const ready = state === "running" || state === "warned";
  if ((wasOver && !over && state !== "stopping") || (outOfTouch && ready)) location.reload();
  wasOver ||= over;
  clockOffset = status.now - Date.now() / 1000;
  localiseTimes();

  const explained = wasCancelled() || message.textContent.includes(status.message);
  const failed = bar.classList.contains("bg-danger") && !explained;
  const words = failed ? "Your server did not start." : over ? status.message : HEADINGS[state];
  if (heading) heading.textContent = words ?? asMade;
  if (promise) promise.hidden = over || failed || state === "stopping";
  showProgress(failed || !(over || wasCancelled()));
  again.hidden = !over || Boolean(place);
  const lines = [...status.notices, timeLimit(status)].filter(Boolean);
  notices.replaceChildren(...lines.map((line) => element("div", {}, line)));
  notices.hidden = !lines.length;
  notify.offer(state === "waiting");
  // JupyterHub 6's own button stops the default server, even on a named server's page.
  if (over || status.actions.length) document.getElementById("stop-server-btn")?.remove();
}

const refresh = follow(USER, SERVER, show);
new MutationObserver(() => {
  localiseTimes();
  if (wasCancelled()) showProgress(false);
  refresh();
}).observe(log, { childList: true });
// This page is left as soon as the server is ready, so that event brings its notification with it.
document.addEventListener("gpu-spawner-notifications", ({ detail }) => announce(detail));
