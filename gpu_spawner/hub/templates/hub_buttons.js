// Keeping the home page's own buttons, which the hub made once, in step with each status.

const PHASES = { ended: "stopped", starting: "active", running: "active", warned: "active" };
const START_LABELS = {
  stopped: "Start My Server",
  waiting: "Follow My Wait",
  active: "My Server",
  stopping: "Stopping…",
};

const hubUrl = (page) => `${window.jhdata.base_url}${page}/${encodeURIComponent(USER)}`;
const start = document.getElementById("start");
const stop = document.getElementById("stop") ?? stopButton();
// A site's own words and address stay for as long as they are true.
const asMade = {
  phase: stop.isConnected ? "active" : "stopped",
  nodes: [...(start?.childNodes ?? [])],
  href: start?.href,
};

function stopButton() {
  const made = element("button", { id: "stop", className: "btn btn-lg btn-danger" }, "Stop My Server");
  made.onclick = () => fetch(`${hubUrl("api/users")}/server`, { method: "DELETE", headers });
  return made;
}

function setDefaultButtons(phase) {
  if (!start) return;
  stop.style.display = "";
  if (phase !== "active") stop.remove();
  else if (!stop.isConnected) start.before(stop, " ");
  const same = phase === asMade.phase;
  start.replaceChildren(...(same ? asMade.nodes : [START_LABELS[phase]]));
  start.href = same ? asMade.href : hubUrl(phase === "stopped" ? "spawn" : "spawn-pending");
  start.classList.toggle("disabled", phase === "stopping");
}

function setRowButtons(row, phase, state) {
  const show = (name, wanted) => row.querySelector(name)?.classList.toggle("hidden", !wanted);
  show(".stop-server", phase === "active");
  show(".start-server", phase === "stopped");
  show(".delete-server", phase === "stopped");
  show(".server-link", phase === "waiting" || (phase === "active" && state !== "starting"));
  const link = row.querySelector(".server-link");
  if (link) link.textContent = phase === "waiting" ? "Waiting in line" : link.getAttribute("href");
}

// Call this when a server's state has changed. `refresh` is called soon after a press of Stop.
function setHubButtons(server, { state }, refresh) {
  const phase = PHASES[state] ?? state;
  const row = document.querySelector(`[data-server-name="${CSS.escape(server)}"]`);
  if (!server) setDefaultButtons(phase);
  else if (row) setRowButtons(row, phase, state);
  const stopper = server ? row?.querySelector(".stop-server") : stop;
  stopper?.addEventListener("click", () => setTimeout(refresh, SOON_MS), { once: true });
}
