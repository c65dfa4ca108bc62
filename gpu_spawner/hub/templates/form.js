const REFRESH_MS = 3000;
const TONES = {
  "starts-now": "success",
  "needs-scale-up": "info",
  "waits-for-quota": "warning",
  "waits-for-capacity": "warning",
  unknown: "secondary",
};

const root = document.getElementById("gpu-spawner");
const form = root.closest("form");
const part = (name) => document.getElementById(`gpu-${name}`);
const [verdict, message, team, duration] = ["verdict", "message", "team-use", "duration"].map(part);
const models = [...root.querySelectorAll("[name=gpu_model]")];
// Each has a button of that name, which takes what the preview offers under that key.
const OFFERS = ["shorter", "alternative", "meanwhile"];
let shown = {};
let latest = 0;

// Rewriting the same text would make a screen reader say it again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// The limit depends on the team, and a server with no GPUs has none.
function showDurations(choices) {
  const listed = [...duration.options].map((option) => [option.value, option.text]);
  if (choices.length && String(listed) !== String(choices)) {
    const chosen = choices.some(([value]) => value === duration.value) ? duration.value : "";
    duration.replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
    duration.value = chosen;
  }
  part("how-long").hidden = duration.disabled = !choices.length;
}

function show(preview) {
  shown = preview;
  for (const key of ["free", "wait"]) {
    for (const cell of root.querySelectorAll(`[data-${key}]`)) {
      setText(cell, preview[key]?.[cell.dataset[key]] ?? "");
    }
  }
  if (preview.durations) showDurations(preview.durations);
  setText(message, preview.message);
  verdict.hidden = !preview.message;
  verdict.dataset.outcome = preview.outcome;
  verdict.className = `alert alert-${TONES[preview.outcome] ?? "danger"} mb-0`;
  setText(team, preview.team);
  team.hidden = !preview.team;
  setText(part("shorter-message"), preview.shorter?.message ?? "");
  for (const name of OFFERS) {
    setText(part(name), preview[name]?.label ?? "");
    part(name).hidden = !preview[name];
  }
}

async function refresh() {
  const ticket = ++latest;
  const fields = [...new FormData(form)].filter(([name]) => /^(gpu|team$|profile)/.test(name));
  // Even while the field is disabled, so that its value is still listed when it comes back.
  fields.push(["duration", duration.value]);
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
  if (ticket === latest) show(preview);
}

function setField(name, value) {
  const field = form.elements[name];
  if (name === "gpu_model") {
    if (models.length > 1) for (const box of models) box.checked = box.value === value;
  } else if (field === duration) {
    duration.add(new Option(value, value, false, true));
    // Where there is no limit the field is disabled, but a reservation may still call for one.
    duration.disabled = false;
  } else if (field && field.type !== "radio") {
    field.value = value;
  }
}

for (const name of OFFERS) {
  part(name).addEventListener("click", () => {
    for (const [field, value] of Object.entries(shown[name].fields)) setField(field, value);
    // Start itself must never send this, not even after the browser's Back button.
    form.elements.gpu_meanwhile.disabled = name !== "meanwhile";
    form.requestSubmit();
    form.elements.gpu_meanwhile.disabled = true;
  });
}

part("several")?.addEventListener("change", ({ target }) => {
  const first = models.find((box) => box.checked);
  for (const box of models) {
    box.checked = target.checked ? box.checked : box === first;
    box.type = target.checked ? "checkbox" : "radio";
  }
});

// Among checkboxes, "Any model" is ticked exactly when no model is.
for (const box of models) {
  box.addEventListener("change", () => {
    const [any, ...named] = models;
    if (box === any) for (const other of named) other.checked = false;
    any.checked = !named.some((other) => other.checked);
  });
}

// Clicking a profile's option selects that profile by script, which fires no change event.
for (const type of ["change", "click"]) form.addEventListener(type, refresh);
setInterval(() => document.hidden || refresh(), REFRESH_MS);
refresh();
