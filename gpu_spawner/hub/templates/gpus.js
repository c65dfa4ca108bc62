// Each button on the GPU page is a form that calls the REST API, and sends its fields as JSON.

const refresh = keepLive(localise, (answered) => {
  document.getElementById("stale").hidden = answered;
});

function showAnswer(lines, ok) {
  const close = element("button", { className: "btn-close", ariaLabel: "Close" });
  const className = `alert alert-dismissible alert-${ok ? "success" : "danger"} shadow mb-0 text-break`;
  const box = element("div", { className }, ...lines.map((line) => element("div", {}, line)), close);
  close.onclick = () => box.remove();
  document.getElementById("answer").replaceChildren(...(lines.length ? [box] : []));
}

const sending = new WeakSet();

document.getElementById("gpus").addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const { method = "POST", confirm: question } = form.dataset;
  if (sending.has(form) || (question && !confirm(question))) return;
  const fields = Object.fromEntries(new FormData(form));
  sending.add(form);
  const response = await fetch(form.getAttribute("action"), {
    method,
    headers,
    body: method === "POST" ? JSON.stringify(fields) : null,
  }).catch(() => null);
  const { message } = (await response?.json().catch(() => null)) ?? {};
  sending.delete(form);
  const said = message || (response?.ok ? "" : `${NO_ANSWER} Try again.`);
  showAnswer(said.split("\n").filter(Boolean), response?.ok);
  refresh();
});
