// The spawn page's GPU fields, and the verdict on what is chosen in them.
// It comes after form_start.js.

const REFRESH_MS = 3000;
const TONES = {
  "starts-now": "success",
  "needs-scale-up": "info",
  "waits-for-quota": "warning",
  "waits-for-capacity": "warning",
  unknown: "secondary",
};

const root = document.getElementById("spawn-choices");
const part = (name) => document.getElementById(`gpu-${name}`);
const modelBoxes = () => [...root.querySelectorAll("[name=gpu_model]")];
// Each has a button of that name, which takes what the preview offers under that key.
const OFFERS = ["shorter", "alternative", "meanwhile"];
let shown = {};
let latest = 0;

// The limit depends on the team, and a server with no GPUs has none.
function showDurations(choices) {
  const duration = part("duration");
  const listed = [...duration.options].map((option) => [option.value, option.text]);
  if (choices.length && String(listed) !== String(choices)) {
    const chosen = choices.some(([value]) => value === duration.value) ? duration.value : "";
    duration.replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
    duration.value = chosen;
  }
  part("how-long").hidden = duration.disabled = !choices.length;
}

// The GPUs on offer have changed. The new fields hold the same choice as the old.
function replaceFields({ fields, layout }) {
  const focused = root.contains(document.activeElement) && document.activeElement.id;
  root.innerHTML = fields;
  root.dataset.layout = layout;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  // They told how the form was filled in from the cluster as it was then.
  const notices = form.querySelectorAll(".filled-in");
  for (const notice of notices) notice.hidden = true;
  document.getElementById("spawn-changed").hidden = !notices.length;
}

// The longest first, since a time on another day begins like the same time today. In one pass,
// since one time in the browser's zone may read like another in the hub's.
function inBrowserZone({ message, times = {}, now }) {
  const texts = Object.keys(times).sort((a, b) => b.length - a.length);
  if (!texts.length) return message;
  const any = new RegExp(texts.map((text) => text.replace(/\W/g, "\\$&")).join("|"), "g");
  return message.replace(any, (text) => when(times[text], now));
}

function show(preview) {
  shown = preview;
  if (preview.layout) replaceFields(preview);
  const [verdict, message, team] = ["verdict", "message", "team-use"].map(part);
  if (!verdict) return;
  for (const key of ["free", "wait"]) {
    for (const cell of root.querySelectorAll(`[data-${key}]`)) {
      setText(cell, preview[key]?.[cell.dataset[key]] ?? "");
    }
  }
  if (preview.durations) showDurations(preview.durations);
  setText(message, inBrowserZone(preview));
  verdict.hidden = !preview.message;
  verdict.dataset.outcome = preview.outcome;
  verdict.className = `alert alert-${TONES[preview.outcome] ?? "danger"} mb-0`;
  setText(team, preview.team);
  team.hidden = !preview.team;
  setText(part("budgets"), preview.budgets?.join("\n") ?? "");
  part("budgets").hidden = !preview.budgets?.length;
  setText(part("shorter-message"), preview.shorter?.message ?? "");
  for (const name of OFFERS) {
    setText(part(name), preview[name]?.label ?? "");
    part(name).hidden = !preview[name];
  }
}

async function refresh() {
  const asked = ++latest;
  if (part("none")) part("none").hidden = part("count").value !== "0";
  const fields = [...new FormData(form)].filter(([name]) => /^(gpu|team$|profile)/.test(name));
  // Even while the field is disabled, so that its value is still listed when it comes back.
  fields.push(["duration", part("duration")?.value ?? ""], ["layout", root.dataset.layout]);
  let preview;
  try {
    const response = await fetch(`${root.dataset.previewUrl}?${new URLSearchParams(fields)}`, {
      headers: { "X-XSRFToken": window.jhdata.xsrf_token },
    });
    if (!response.ok) throw new Error(response.statusText);
    preview = await response.json();
  } catch {
    const text = "This page is out of date. You can still start, or reload it to see what is free.";
    preview = { outcome: "unknown", message: text, team: "" };
  }
  if (asked === latest) show(preview);
}

// A model or a memory with no count would start a server with no GPU.
function chooseACount() {
  if (part("count").value === "0") part("count").value = "1";
}

function allowSeveral(several) {
  const first = modelBoxes().find((box) => box.checked);
  for (const box of modelBoxes()) {
    box.checked = several ? box.checked : box === first;
    box.type = several ? "checkbox" : "radio";
  }
}

// Among checkboxes, "Any model" is ticked exactly when no model is.
function settleModels(changed) {
  const [any, ...named] = modelBoxes();
  if (changed === any) for (const other of named) other.checked = false;
  any.checked = !named.some((other) => other.checked);
}

root.addEventListener("click", ({ target }) => {
  // A click on the model that is already chosen fires no change event.
  if (target.name === "gpu_model" && target.checked) chooseACount();
  const pressed = OFFERS.find((name) => target === part(name));
  if (pressed) start(shown[pressed].fields);
});

root.addEventListener("change", ({ target }) => {
  if (target === part("several")) allowSeveral(target.checked);
  if (target === part("memory") && target.value) chooseACount();
  if (target.name === "gpu_model") settleModels(target);
});

// Clicking a profile's option selects that profile by script, which fires no change event.
for (const type of ["change", "click"]) form.addEventListener(type, refresh);
setInterval(() => document.hidden || refresh(), REFRESH_MS);
refresh();
