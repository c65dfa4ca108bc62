/** The figures and times of a status, as text. Every reason is in the hub's own words. */

import type { Failure } from "./documents";
import type { Group, Job, JobForm } from "./jobs";
import type { ServerStatus, Use } from "./status";

const GIB = 2 ** 30;

/** The status bar's text, such as "T4 · 42% · 3 h 20 min left". */
export function summary(status: ServerStatus): string {
  const { gpus, use, warning, place, ends_at, now } = status;
  if (status.state === "stopping") return "Server stopping";
  const parts = [];
  if (gpus) parts.push(gpuName(gpus));
  if (use) parts.push(percent(use.busy));
  if (place?.turn_until) {
    parts.push(`Your GPU is held for ${span(place.turn_until - now)}`);
  } else if (place) {
    parts.push(place.position ? `No. ${place.position} in line for a GPU` : "Waiting for a GPU");
  }
  if (warning) {
    parts.push(`stops in ${span(warning.at - now)}`);
  } else if (ends_at) {
    parts.push(`${span(ends_at - now)} left`);
  }
  if (!warning && status.budgets[0]?.summary) parts.push(status.budgets[0].summary);
  return parts.join(" · ");
}

export function heading({ warning, place, gpus }: ServerStatus): string {
  if (warning) return "Your server is about to stop";
  if (place) return place.turn_until ? "It is your turn for a GPU" : "Waiting for a GPU";
  return gpus ? "Your GPU" : "Your server";
}

export function explanation({ state, warning, place, message }: ServerStatus): string {
  return state === "stopping" ? message : (warning?.message ?? place?.message ?? message);
}

/** Pairs of a term and its value. */
export function facts({
  gpus,
  use,
  warning,
  place,
  ends_at,
  now,
}: ServerStatus): [string, string][] {
  const rows: [string, string][] = [];
  if (warning) rows.push(["Stops", when(warning.at - now)]);
  if (ends_at && warning?.at !== ends_at) rows.push(["Time limit", when(ends_at - now)]);
  if (place?.turn_until) {
    rows.push(["Your turn ends", when(place.turn_until - now)]);
  } else if (place?.starts_by) {
    const term = place.expected ? "Your turn, expected" : "Your turn, at the latest";
    rows.push([term, when(place.starts_by - now)]);
  }
  if (gpus) rows.push(["GPU", gpuName(gpus)]);
  if (use) rows.push(["Busy", percent(use.busy)]);
  if (use && memory(use)) rows.push(["GPU memory", memory(use)]);
  return rows;
}

/** Such as "3 h 20 min left · GPU 42% · 6.1 of 16.0 GiB". */
export function jobFacts(job: Job, now: number): string {
  const { state, starts_by, started, ended, ends_at, use } = job;
  const parts = [];
  if (state === "waiting" && starts_by) {
    parts.push(`${job.expected ? "Expected" : "At the latest"} ${when(starts_by - now)}`);
  } else if (state === "running") {
    if (ends_at) parts.push(`${span(ends_at - now)} left`);
    else if (started) parts.push(`Running for ${span(now - started)}`);
    if (use) parts.push(`GPU ${percent(use.busy)}`, memory(use));
  } else if (ended) {
    parts.push(`Ended ${clock(ended - now)}`);
    if (started) parts.push(`ran for ${span(ended - started)}`);
  }
  return parts.filter(Boolean).join(" · ");
}

/** Such as "994 waiting · 2 running · 4 succeeded". */
export function jobCounts({ counts }: Group): string {
  return Object.entries(counts)
    .map(([state, count]) => `${count.toLocaleString()} ${state}`)
    .join(" · ");
}

/** The verdict, with each of its times in the browser's zone. The longest is matched first. */
export function verdict({ message, times }: JobForm): string {
  const texts = Object.keys(times).sort((a, b) => b.length - a.length);
  if (!texts.length) return message;
  const any = new RegExp(texts.map((text) => text.replace(/\W/g, "\\$&")).join("|"), "g");
  return message.replace(any, (text) => clock((times[text] ?? 0) - Date.now() / 1000));
}

/** A log as a terminal would leave it: no colour codes, and only the last state of a progress bar. */
export function plain(log: string): string {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: these are what it removes
  const lines = log.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
  return lines.map((line) => line.split("\r").filter(Boolean).at(-1) ?? "").join("\n");
}

export function notSaved({ path, error }: Failure): string {
  return error === null
    ? `${path} is not saved, because it has changed on disk. Save it yourself to choose a version, or save it under another name.`
    : `${path} could not be saved, and will be tried again. ${error}`;
}

export function notSavedAtStop(paths: string[], stillStopped: boolean): string[] {
  const advice = stillStopped
    ? "Keep this tab open, start the server again, and then save them here."
    : "Save them before you reload.";
  return paths.length ? [`Changes to ${paths.join(", ")} are not saved. ${advice}`] : [];
}

function gpuName({ count, model }: NonNullable<ServerStatus["gpus"]>): string {
  return `${count} × ${model || "GPU"}`;
}

function memory({ memory_used, memory_total }: Use): string {
  const total = memory_total ? ` of ${(memory_total / GIB).toFixed(1)}` : "";
  return memory_used === null ? "" : `${(memory_used / GIB).toFixed(1)}${total} GiB`;
}

function percent(fraction: number): string {
  return `${Math.round(fraction * 100)}%`;
}

/** Rounded down, so that it never promises time that is not there. */
function span(seconds: number): string {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (minutes < 1) return "under a minute";
  if (hours < 1) return `${minutes} min`;
  if (hours >= 48) return `${Math.floor(hours / 24)} days`;
  return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
}

function when(seconds: number): string {
  return `in ${span(seconds)} (${clock(seconds)})`;
}

/** It counts from the browser's clock, which the user reads, and which may differ from the hub's. */
function clock(seconds: number): string {
  const moment = new Date(Date.now() + seconds * 1000);
  const today = moment.toDateString() === new Date().toDateString();
  return moment.toLocaleString(undefined, {
    ...(today ? {} : { month: "short", day: "numeric" }),
    hour: "numeric",
    minute: "2-digit",
  });
}
