// What Start does, given the server's status. The page may have been reached by Back, or left
// open in another tab, so its server may be in line or running by now.

const RUNS = ["This server is already running.", "Open it"];
// For each state in which the hub would refuse a start: what to say, and the link's text.
const BUSY = {
  waiting: ["You are already waiting.", "Keep waiting"],
  starting: ["This server is already starting.", "Watch it start"],
  running: RUNS,
  warned: RUNS,
  stopping: ["You can start again in a moment.", ""],
};
const CHANGE = "You can ask for what is chosen above instead. That gives up your place in line.";
const REFUSED = "What is chosen above cannot run. Choose something else to change your request.";

const piece = (name) => document.getElementById(`spawn-${name}`);
const form = piece("active").closest("form");
let current = null;
let offer = null; // the fields of the one-click offer that was pressed, in place of the form's
let cleared = false; // whether the status allows the submission that is now being made

// Rewriting the same text would make a screen reader say it again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function say(name, text) {
  setText(piece(name), text);
  piece(name).hidden = !text;
}

function showStatus(status) {
  current = status;
  if (!status) return;
  const [state, link] = BUSY[status.state] ?? [];
  piece("active").hidden = !state;
  // Pressing Start takes up a kept place. The notice of that goes once the place has.
  if (state || !status.place) piece("kept")?.remove();
  say("ending", status.state === "ended" && !status.place ? status.message : "");
  if (!state) return;
  const waits = status.state === "waiting";
  const estimate = waits && status.place?.starts_by;
  const verb = status.place?.expected ? "It is expected to start" : "It starts";
  const by = estimate ? ` ${verb} by ${when(estimate, status.now)}.` : "";
  say("state", state);
  say("why", waits || !link ? status.message + by : "");
  say("go", link);
  if (!waits) say("advice", "");
  else if (!piece("advice").textContent) say("advice", CHANGE);
  piece("change").hidden = !waits;
}

const askAgain = follow(USER, SERVER, showStatus);

// An offer changes what is sent and not the form, so the hub can remember the user's own choice.
function withOffer({ formData }) {
  const own = [...formData].filter(([name]) => /^(gpu|team$|duration$|profile)/.test(name));
  formData.set("form_chosen", new URLSearchParams(own));
  for (const [name, value] of Object.entries(offer)) {
    if (form.elements[name] || name === "gpu_meanwhile") formData.set(name, value);
  }
}

function submit(submitter) {
  cleared = true;
  if (offer) form.addEventListener("formdata", withOffer);
  form.requestSubmit(submitter);
  form.removeEventListener("formdata", withOffer);
  cleared = false;
}

async function start(fields, submitter) {
  offer = fields;
  await askAgain();
  if (current && BUSY[current.state]) piece("active").focus();
  else submit(submitter);
}

// This runs before the hub's own handler, which would put a spinner in place of Start.
function holdSubmission(event) {
  if (cleared || event.target !== form) return;
  event.preventDefault();
  event.stopPropagation();
  start(null, event.submitter);
}

async function changeRequest() {
  if (!offer && form.querySelector("#gpu-verdict.alert-danger")) return say("advice", REFUSED);
  if (!form.reportValidity()) return;
  await askAgain();
  // If its turn has just come, the page now says so, and the user can think again.
  if (current && current.state !== "waiting") return;
  const leave = current?.actions.find(({ name }) => name === "leave");
  const left = leave && (await fetch(leave.url, { method: "POST", headers }).catch(() => null));
  if (left?.ok) submit();
  else say("advice", "The hub is not answering, so your request is as it was. Try again.");
}

document.addEventListener("submit", holdSubmission, { capture: true });
form.addEventListener("change", () => {
  offer = null;
  if (current?.state === "waiting") say("advice", CHANGE);
});
piece("change").addEventListener("click", async ({ target }) => {
  target.disabled = true;
  await changeRequest();
  target.disabled = false;
});
// Back may restore the page as it was left, with the hub's spinner in place of Start.
window.addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  offer = null;
  for (const child of form.querySelectorAll(".feedback-container > *")) {
    child.classList.toggle("hidden", child.matches(".feedback-widget"));
    child.disabled = false;
  }
  askAgain();
});
