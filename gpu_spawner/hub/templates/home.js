// Each server's status, in the home page's announcement.

const banner =
  document.querySelector(".announcement") ??
  element("div", { className: "container text-center announcement alert alert-warning" });
const cards = document.getElementById("gpu-servers") ?? element("div", { id: "gpu-servers" });
const notify = notifyButton();
const budgets = element("p", { id: "gpu-budgets", className: "my-2", style: "white-space: pre-line" });
const PAST_SERVERS = `${window.jhdata.base_url}gpus/runs?kind=notebook`;

// What is worth saying. The hub's own buttons already show whether a server runs.
function sentences(status) {
  const { state, message, now, gpus, use, maintenance_at, warning, place, actions } = status;
  const uneventful = { running: !gpus && !maintenance_at, starting: !actions.length, stopped: !place };
  return [
    ...status.notices,
    timeLimit(status),
    !uneventful[state] && message,
    warning && `It stops at ${when(warning.at, now)}.`,
    use && describeUse(use),
    place && place.message !== message && place.message,
    place?.turn_until && `Your turn is held until ${when(place.turn_until, now)}.`,
    place?.starts_by &&
      (place.expected
        ? `Your turn is expected by ${when(place.starts_by, now)}.`
        : `Your turn comes by ${when(place.starts_by, now)} at the latest.`),
  ].filter(Boolean);
}

function addCard(server) {
  const words = element("p", { className: "mb-0" });
  const actions = controls(server, () => refresh());
  const past = element("a", { className: "alert-link", href: PAST_SERVERS }, "See when and why");
  const card = element("section", { className: "my-2", hidden: true }, words, past, ...actions.parts);
  card.ariaLabel = server ? `Server ${server}` : "Your server";
  card.dataset.server = server;
  let shown;

  function show(status) {
    actions.show(status);
    if (!status) return;
    if (shown?.state !== status.state) setHubButtons(server, status, refresh);
    const text = sentences(status).join(" ");
    words.textContent = server ? `${server}: ${text}` : text;
    const urgency = status.warning ? "danger" : status.place?.turn_until ? "success" : "";
    card.dataset.urgency = urgency;
    words.classList.toggle("fw-bold", Boolean(urgency));
    card.dataset.state = status.state;
    card.hidden = !text;
    past.hidden = !(KEEPS_HISTORY && status.state === "ended");
    // A screen reader is told of a warning once, and not at each step of its countdown.
    card.role = urgency ? "alert" : null;
    card.ariaLive = shown?.state === status.state ? "off" : null;
    card.mayNotify = Boolean(status.gpus || status.place);
    card.budgets = status.budgets.map(({ message }) => message);
    shown = status;
    layOut();
  }

  const refresh = follow(USER, server, show);
  return card;
}

function layOut() {
  if (!cards.contains(live[0])) cards.replaceChildren(...live, budgets, notify);
  budgets.textContent = [...new Set(live.flatMap((card) => card.budgets ?? []))].join("\n");
  budgets.hidden = !budgets.textContent;
  notify.offer(live.some((card) => card.mayNotify));
  if (!cards.isConnected) banner.append(cards);
  if (!banner.isConnected) document.querySelector("nav")?.after(banner);
  const isQuiet = !siteAnnounces && live.every((card) => card.hidden);
  banner.hidden = isQuiet && budgets.hidden;
  const urgent = (level) => live.some((card) => card.dataset.urgency === level);
  const colour = ["danger", "success"].find(urgent) ?? (isQuiet ? "secondary" : "warning");
  for (const one of ["danger", "success", "warning", "secondary"]) {
    banner.classList.toggle(`alert-${one}`, one === colour);
  }
}

const siteAnnounces = [...banner.childNodes].some((node) => node !== cards);
const live = SERVERS.map(addCard);
