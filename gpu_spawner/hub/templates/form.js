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
const [verdict, message, team, button] = ["verdict", "message", "team-use", "alternative"].map(
  (name) => document.getElementById(`gpu-${name}`),
);
let alternative = null;
let latest = 0;

// Rewriting the same text would make a screen reader say it again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function show(preview) {
  for (const count of root.querySelectorAll("[data-free]")) {
    setText(count, preview.free[count.dataset.free] ?? "");
  }
  setText(message, preview.message);
  verdict.hidden = !preview.message;
  verdict.dataset.outcome = preview.outcome;
  verdict.className = `alert alert-${TONES[preview.outcome] ?? "danger"} mb-0`;
  setText(team, preview.team);
  team.hidden = !preview.team;
  alternative = preview.alternative;
  setText(button, alternative?.label ?? "");
  button.hidden = !alternative;
}

async function refresh() {
  const ticket = ++latest;
  const fields = [...new FormData(form)].filter(([name]) => /^(gpu|team$|profile)/.test(name));
  let preview;
  try {
    const response = await fetch(`${root.dataset.previewUrl}?${new URLSearchParams(fields)}`, {
      headers: { "X-XSRFToken": window.jhdata.xsrf_token },
    });
    if (!response.ok) throw new Error(response.statusText);
    preview = await response.json();
  } catch {
    const text = "This page is out of date. You can still start, or reload it to see what is free.";
    preview = { free: {}, outcome: "unknown", message: text, team: "", alternative: null };
  }
  if (ticket === latest) show(preview);
}

button.addEventListener("click", () => {
  for (const [name, value] of Object.entries(alternative.fields)) {
    const field = form.elements[name];
    if (field && field.type !== "radio") field.value = value;
  }
  form.requestSubmit();
});

// Clicking a profile's option selects that profile by script, which fires no change event.
for (const type of ["change", "click"]) form.addEventListener(type, refresh);
setInterval(() => document.hidden || refresh(), REFRESH_MS);
refresh();
