// The user's background jobs, at the foot of the home page. An array is one entry.

const JOBS_URL = `${window.jhdata.base_url}api/gpus/users/${encodeURIComponent(USER)}/jobs`;
const MOST_OF_AN_ARRAY = 30;
const PANEL_URL = `${window.jhdata.base_url}api/gpu/job-panel/${encodeURIComponent(USER)}/`;
const POLL_NO_JOBS_MS = 10000;
// An array is in the first of these states that any of its jobs is in.
const COLOURS = { running: "primary", waiting: "warning", failed: "danger", cancelled: "secondary", succeeded: "success" };
const STATES = Object.keys(COLOURS);

const isUnfinished = ({ state }) => state === "running" || state === "waiting";
const unfinishedIn = ({ counts }) => (counts.running ?? 0) + (counts.waiting ?? 0);
const part = (tag, className, ...children) => element(tag, { className }, ...children.filter(Boolean));
const badge = (colour, text) => part("span", `badge text-bg-${colour} me-2`, text);
const count = (number) => number.toLocaleString("en");

function describeJob(job, now) {
  const { message, starts_by, expected, ends_at, ended, use } = job;
  const past = { dateStyle: "medium", timeStyle: "short" };
  return [
    message,
    starts_by && (expected ? `It is expected to start by ${when(starts_by, now)}.` : `It starts by ${when(starts_by, now)}.`),
    ends_at && `Its time is up at ${when(ends_at, now)}.`,
    use && describeUse(use),
    ended && `Ended ${new Date(ended * 1000).toLocaleString([], past)}.`,
  ].filter(Boolean).join(" ");
}

// The action is in an attribute, because `morph` keeps the old button and would keep its handler.
function jobButton(title, action) {
  const style = action.method === "DELETE" ? "btn-secondary" : "btn-primary";
  const made = part("button", `btn btn-sm ${style}`, action.label);
  made.ariaLabel = `${action.label}: ${title}`;
  made.dataset.action = JSON.stringify(action);
  return made;
}

function entry({ id, title, state, spare, actions }, ...body) {
  const name = part("span", "fw-semibold me-2", title);
  const heading = part("div", "", badge(COLOURS[state], state), name, spare && badge("secondary", "spare"));
  heading.style.flex = "1 1 10rem";
  const buttons = actions.map((action) => Object.assign(jobButton(title, action), { id: `${id}-${action.name}` }));
  const top = part("div", "d-flex flex-wrap align-items-center gap-2", heading, ...buttons);
  return Object.assign(part("li", "list-group-item text-break", top, ...body), { id });
}

function jobEntry(job, now) {
  const { id, name, index, state, started, attempt, log, output } = job;
  const title = index === null ? `Job ${id}: ${name}` : `Job ${id}, index ${index}`;
  const cancel = { name: "cancel", label: "Cancel", method: "DELETE", url: `${JOBS_URL}/${id}`, confirm: `Cancel job ${id}, ${name}?` };
  const actions = [...(index === null ? job.actions : []), ...(isUnfinished(job) ? [cancel] : [])];
  const file = (label, path) => path && part("div", "small text-body-secondary", `${label}: `, part("code", "text-body", `~/${path}`));
  const files = started || attempt > 1 || job.exit_code !== null ? [file("Log", log), file("Notebook", output)] : [];
  const spare = job.spare && index === null;
  return entry({ id: `job-${id}`, title, state, spare, actions }, part("div", "mt-1", describeJob(job, now)), ...files);
}

// `counts` are of the whole array, and `jobs` are a few of its members.
function arrayEntry(group, now) {
  const { id, last_id, name, counts, jobs } = group;
  const states = STATES.filter((state) => counts[state]);
  const total = states.reduce((sum, state) => sum + counts[state], 0);
  const left = unfinishedIn(group);
  const confirm = `Cancel all of ${name} that has not ended? That is ${count(left)} of its ${count(total)} jobs.`;
  const cancel = { name: "cancel", label: "Cancel all", method: "DELETE", url: `${JOBS_URL}?ids=${id}-${last_id}`, confirm };
  const actions = [...(jobs.find((job) => job.actions.length)?.actions ?? []), ...(left ? [cancel] : [])];

  const bar = part("div", "progress my-2");
  bar.ariaHidden = true;
  bar.style.height = "0.4rem";
  for (const state of ["succeeded", "failed", "cancelled", "running"]) {
    bar.appendChild(part("div", `bg-${COLOURS[state]}`)).style.width = `${(100 * (counts[state] ?? 0)) / total}%`;
  }
  const next = jobs.find(({ state }) => state === "waiting");
  const rank = ({ state }) => (state === "failed" ? -1 : STATES.indexOf(state));
  const shown = [...jobs].sort((one, other) => rank(one) - rank(other)).slice(0, MOST_OF_AN_ARRAY);
  const summary = shown.length < total ? `${shown.length} of its ${count(total)} jobs` : "Its jobs";
  const members = part("ul", "list-group list-group-flush", ...shown.map((job) => jobEntry(job, now)));
  return entry(
    { id: `array-${id}`, title: `Jobs ${id} to ${last_id}: ${name}`, state: states[0], spare: jobs[0].spare, actions },
    bar,
    part("div", "", `${states.map((state) => `${count(counts[state])} ${state}`).join(", ")}.`),
    part("div", "", next && `Next is job ${next.id}. ${describeJob(next, now)}`),
    part("details", "", part("summary", "small text-body-secondary", summary), members),
  );
}

// What has yet to end comes first, and then the latest.
function jobList({ groups, now }) {
  const inOrder = [...groups.filter(unfinishedIn), ...groups.filter((group) => !unfinishedIn(group))];
  const entryOf = (group) => (group.jobs[0].array ? arrayEntry(group, now) : jobEntry(group.jobs[0], now));
  return part("ul", "list-group", ...inOrder.map(entryOf));
}

const jobsNotify = notifyButton("when a job ends");
const jobsAnswer = element("p", { className: "mb-2 fst-italic", role: "status" });
const listed = part("ul", "list-group");
const theRest = part("p", "small text-body-secondary mt-2", "To list them all, run ", part("code", "text-body", "gpu jobs --all"), " in a terminal on your server.");
const jobsSection = element(
  "section",
  { id: "gpu-jobs", className: "container my-4", ariaLabel: "Your jobs", hidden: true },
  part("div", "d-flex align-items-baseline", part("h2", "me-auto", "Your jobs"), jobsNotify),
  jobsAnswer,
  listed,
  theRest,
);
// The hub's theme has the same blue for success as for what runs.
jobsSection.style.setProperty("--bs-success-rgb", "25, 135, 84");
const lastOfPage = [...document.querySelectorAll("body > .container:not(.announcement), body > main")].at(-1);
if (lastOfPage) lastOfPage.after(jobsSection);
else document.body.append(jobsSection);

function showJobs(panel) {
  if (!panel) {
    jobsAnswer.textContent = `${NO_ANSWER} This is how your jobs last stood.`;
    return;
  }
  // The answer to a press stays until a job has moved on.
  const counts = JSON.stringify(panel.groups.map((group) => group.counts));
  if (counts !== listed.counts || jobsAnswer.textContent.startsWith(NO_ANSWER)) jobsAnswer.textContent = "";
  listed.counts = counts;
  morph(listed, jobList(panel));
  theRest.hidden = !panel.has_more;
  const isLinkedTo = jobsSection.hidden && location.hash === "#gpu-jobs";
  jobsSection.hidden = !panel.groups.length;
  if (isLinkedTo) jobsSection.scrollIntoView();
  jobsNotify.offer(panel.groups.some(unfinishedIn));
  announce([...panel.endings, ...panel.news]);
}

const refreshJobs = poll(PANEL_URL, (panel) => (panel?.groups.some(unfinishedIn) ? POLL_MS : POLL_NO_JOBS_MS), showJobs);
const pressed = new WeakSet();

listed.onclick = async ({ target }) => {
  if (!target.dataset.action || pressed.has(target)) return;
  pressed.add(target);
  const told = await carryOut(SERVERS, JSON.parse(target.dataset.action));
  pressed.delete(target);
  if (told === null) return;
  await refreshJobs();
  jobsAnswer.textContent = told;
};
