// A page's times, and the scale of the GPU page's timeline, in the browser's zone.

const CLOCK = { hour: "numeric", minute: "2-digit" };
const TODAY = new Intl.DateTimeFormat([], CLOCK);
const DAY = { weekday: "short", day: "numeric", month: "short", ...CLOCK };
const DATED = new Intl.DateTimeFormat([], DAY);
const WITH_YEAR = new Intl.DateTimeFormat([], { year: "numeric", ...DAY });
const HALF_A_YEAR_MS = 183 * 86400 * 1000;
const HOUR = new Intl.DateTimeFormat([], { hour: "numeric" });
const SCALES = {
  // "4 PM" is plainly a time, but "16" is not.
  day: { hours: 4, format: TODAY.resolvedOptions().hour12 ? HOUR : TODAY },
  week: { hours: 24, format: new Intl.DateTimeFormat([], { weekday: "short" }) },
};
const ZONE = TODAY.resolvedOptions().timeZone;

// `now` is the hub's, whose clock counts.
function localise(page) {
  const now = new Date(page.querySelector("[data-now]").dataset.now * 1000);
  for (const time of page.querySelectorAll("time")) {
    const then = new Date(time.dateTime);
    const dated = Math.abs(now - then) > HALF_A_YEAR_MS ? WITH_YEAR : DATED;
    time.textContent = (then.toDateString() === now.toDateString() ? TODAY : dated).format(then);
  }
  for (const name of page.querySelectorAll(".zone")) name.textContent = ZONE;
  for (const field of page.querySelectorAll("[name=timeZone]")) field.defaultValue = ZONE;
  for (const block of page.querySelectorAll(".block")) {
    block.title = block.querySelector(".says").textContent.replace(/\s+/g, " ").trim();
  }
  for (const scale of page.querySelectorAll(".scale")) {
    scale.replaceChildren(...ticks(now, SCALES[scale.dataset.span]));
  }
}

// They are counted on the calendar, since a day on which the clocks change is not 24 hours long.
function* ticks(now, { hours, format }) {
  const first = Math.floor(now.getHours() / hours) + 1;
  for (let step = first; step < first + 7; step++) {
    const at = new Date(now.getFullYear(), now.getMonth(), now.getDate(), step * hours);
    const tick = document.createElement("span");
    tick.style.setProperty("--from", Math.round((at - now) / 1000));
    tick.textContent = format.format(at);
    yield tick;
  }
}
