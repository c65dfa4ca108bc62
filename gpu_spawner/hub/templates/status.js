// Following a server's status, for any of the hub's pages. A page's own script comes after this.

const POLL_MS = 3000;
const POLL_STOPPED_MS = 5000;
const SOON_MS = 500;
const PATIENCE_MS = 20000;
// The JupyterLab extension keeps the same record, so only one tab shows each notification.
const TOLD = "gpu-spawner-told";
// A budget stays low for weeks, in which other notifications would push it out of that record.
const TOLD_OF_BUDGETS = "gpu-spawner-told-of-budgets";
const REMEMBERED = 50;
const NO_ANSWER = "The hub is not answering.";

const headers = { "X-XSRFToken": window.jhdata.xsrf_token };
const isActive = ({ state }) => state !== "stopped" && state !== "ended";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Calls `show` with each answer, or with null while there is none, and then waits for as long as
// `pause` says. Returns a function that asks at once. It goes on in a hidden tab, which is where
// notifications matter.
function poll(url, pause, show) {
  let timer;
  let latest = 0;
  async function ask() {
    clearTimeout(timer);
    const turn = ++latest;
    const answer = await fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE_MS) })
      .then((response) => (response.ok ? response.json() : null))
      .catch(() => null);
    if (turn !== latest) return;
    timer = setTimeout(ask, pause(answer));
    show(answer);
  }
  document.addEventListener("visibilitychange", () => document.hidden || ask());
  ask();
  return ask;
}

// Polls a server's status, and raises its notifications.
function follow(user, server, show) {
  const path = [user, server].map(encodeURIComponent).join("/");
  const pause = (status) =>
    status?.state === "stopping" ? SOON_MS : status && !isActive(status) ? POLL_STOPPED_MS : POLL_MS;
  return poll(`${window.jhdata.base_url}api/gpu/server/${path}`, pause, (status) => {
    show(status);
    if (status) announce(status.news);
  });
}

// Carries out an action, and returns what to tell the user.
async function press({ url, confirm: question, method = "POST" }, signal = null) {
  if (question && !confirm(question)) return "";
  const response = await fetch(url, { method, headers, signal }).catch(() => null);
  const { message = "", next } = (await response?.json().catch(() => null)) ?? {};
  const page = (path) => path.replace(/\/$/, "");
  if (next && page(next) !== page(location.pathname)) location.assign(next);
  return message || (response?.ok ? "" : `${NO_ANSWER} Try again.`);
}

// Such as "14:05 (in 4 minutes)", in the browser's zone. `now` is the hub's, whose clock counts.
function when(at, now) {
  const [then, left] = [new Date(at * 1000), at - now];
  const today = then.toDateString() === new Date(now * 1000).toDateString();
  const day = today ? {} : { weekday: "short", day: "numeric", month: "short" };
  const time = then.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit" });
  const units = Object.entries({ day: 86400, hour: 3600, minute: 60 });
  const [unit, length] = units.find(([, length]) => left >= 2 * length) ?? ["second", 1];
  // Near a stop, it is better to understate the time that is left.
  const count = (length > 60 ? Math.round : Math.floor)(left / length);
  const relative = new Intl.RelativeTimeFormat("en").format(count, unit);
  return `${time} (${left < 1 ? "any moment now" : relative})`;
}

function announce(notifications) {
  // A page that is not served over HTTPS may have no such API.
  if (window.Notification?.permission !== "granted") return;
  for (const { id, kind, message } of notifications) {
    const record = kind === "budget" ? TOLD_OF_BUDGETS : TOLD;
    const told = JSON.parse(localStorage.getItem(record) ?? "[]");
    if (told.includes(id)) continue;
    localStorage.setItem(record, JSON.stringify([...told, id].slice(-REMEMBERED)));
    // Two tabs may get here at once. The browser shows one notification for each tag.
    new Notification("JupyterHub", { body: message, tag: id }).onclick = () => window.focus();
  }
}

// The browser asks for its permission only after a click on this. Call `offer` to show it.
function notifyButton(occasion = "when your turn comes, and before your server is stopped") {
  const button = element("button", { className: "btn btn-link", hidden: true }, "Notify me");
  button.title = `Get a notification ${occasion}`;
  button.offer = (wanted) => {
    button.hidden = !(wanted && window.Notification?.permission === "default");
  };
  button.onclick = () => Notification.requestPermission().then(() => button.offer(true));
  return button;
}
