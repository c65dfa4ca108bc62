// Each button on the GPU page is in a form, whose fields go to the REST API as JSON.

const refresh = keepLive(localise, (answered) => {
  document.getElementById("stale").hidden = answered;
});

function showAnswer(kind, message, inTheWay = []) {
  const close = element("button", { className: "btn-close", ariaLabel: "Close" });
  const className = `alert alert-dismissible alert-${kind} shadow mb-0 text-break`;
  const works = element("ul", { className: "mb-0" }, ...inTheWay.map((one) => element("li", {}, one)));
  const box = element("div", { className }, message, works, close);
  close.onclick = () => box.remove();
  document.getElementById("answer").replaceChildren(...(message ? [box] : []));
}

function fieldsOf(form, button) {
  const fields = "dryRun" in button.dataset ? { dryRun: true } : {};
  for (const { name, type, value, checked } of form.elements) {
    if (!name || !value) continue;
    fields[name] = { checkbox: checked, number: Number(value) }[type] ?? value;
  }
  // Shorten is Extend by less than nothing.
  if ("shortens" in button.dataset) fields.by = `-${fields.by.trim().replace(/^[-+]/, "")}`;
  return fields;
}

const sending = new WeakSet();

document.getElementById("gpus").addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const { method = "POST", confirm: question } = form.dataset;
  if (sending.has(form) || (question && !confirm(question))) return;
  const fields = fieldsOf(form, event.submitter);
  sending.add(form);
  const response = await fetch(form.action, {
    method,
    headers: { ...headers, "Content-Type": "application/json" },
    body: method === "POST" ? JSON.stringify(fields) : null,
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(() => null);
  const { message, stops, in_the_way: inTheWay = stops } = (await response?.json().catch(() => null)) ?? {};
  sending.delete(form);
  if (!response?.ok) showAnswer("danger", message || `${NO_ANSWER} Try again.`);
  else if (fields.dryRun) showAnswer("info", `This can be done, but has not been yet. ${message}`, inTheWay);
  else showAnswer(inTheWay?.length ? "warning" : "success", message, inTheWay);
  refresh();
});
