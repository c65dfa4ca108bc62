/** A user's background jobs: what the hub says of them, and the files that they leave. */

import { Notification } from "@jupyterlab/apputils";
import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";
import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import { type Hub, HubError } from "./hub";
import { showLowBudgets } from "./notices";
import { announce, isFirstTime } from "./notifications";
import type { Action, ServerNotification, Use } from "./status";

const PAGE = 20;
const WATCHED_MS = 2_000;
const OFTEN_MS = 5_000;
const SELDOM_MS = 30_000;
const SHOWN = "gpu-spawner-endings";

export type JobState = "waiting" | "running" | "succeeded" | "failed" | "cancelled";

export interface Job {
  id: number;
  name: string;
  state: JobState;
  message: string;
  /** A path in the home, as is `output`, the notebook that it writes. */
  log: string;
  output: string | null;
  index: number | null;
  gpus: number;
  attempt: number;
  started: number | null;
  ended: number | null;
  starts_by: number | null;
  expected: boolean;
  ends_at: number | null;
  use: Use | null;
  actions: Action[];
}

/** The jobs of one submission. `counts` is of all of them, and `jobs` has the most relevant. */
export interface Group {
  id: number;
  last_id: number;
  name: string;
  counts: Partial<Record<JobState, number>>;
  jobs: Job[];
}

export interface JobList {
  now: number;
  groups: Group[];
  has_more: boolean;
  endings: (ServerNotification & { succeeded: boolean })[];
  news: ServerNotification[];
}

export type Options = Record<string, unknown>;

export interface Field {
  name: string;
  label: string;
  /** A list, if several may be chosen. */
  value: unknown;
  /** Null if its value is typed. */
  choices: { value: unknown; label: string; detail: string }[] | null;
  help: string;
  of_profile: boolean;
}

export interface JobForm {
  fields: Field[];
  switches: Field[];
  outcome: string;
  refused: boolean;
  message: string;
  times: Record<string, number>;
  team: string;
  budgets: string[];
  offers: { label: string; options: Options }[];
}

/** What `JobFiles` in the server extension answers, by the name of its method. */
interface FileAnswers {
  parameters: { source: string | null };
  request: { body: string };
  tail: { text: string; offset: number; follows: boolean };
  use: Record<number, Use | null>;
  document: { path: string };
}

/** Ask the server extension. The message of any error is for the user. */
export async function askServer<Name extends keyof FileAnswers>(
  name: Name,
  values: object,
): Promise<FileAnswers[Name]> {
  const settings = ServerConnection.makeSettings();
  const url = URLExt.join(settings.baseUrl, "gpu-spawner/jobs", name);
  const init = { method: "POST", body: JSON.stringify(values) };
  const response = await ServerConnection.makeRequest(url, init, settings).catch(() => null);
  const body = await response?.json().catch(() => null);
  if (response?.ok && body) return body;
  throw new Error(body?.message ?? "Your server did not answer. Try again in a moment.");
}

/** Follows the list, and tells the user of each ending. */
export class Jobs {
  readonly changed = new Signal<this, void>(this);
  /** The user has pressed the button of a notification. */
  readonly wanted = new Signal<this, void>(this);
  /** The jobs whose output is open. They stay in the list, however many end after them. */
  readonly kept = new Set<number>();
  /** Null until the hub has answered, and for somebody with whom the server is only shared. */
  list: JobList | null = null;
  stale = false;

  private limit = PAGE;
  private isInView = false;
  private readonly poll = new Poll({
    auto: false,
    factory: () => this.read(),
    frequency: { interval: OFTEN_MS, backoff: true, max: SELDOM_MS },
    standby: "never",
  });

  constructor(private readonly hub: Hub) {}

  start(): void {
    void this.poll.start();
  }

  /** The hub revokes this tab's token when its server stops. */
  stop(): void {
    this.poll.dispose();
    this.stale = true;
    this.changed.emit();
  }

  refresh(): void {
    if (this.list) void this.poll.refresh();
  }

  showMore(): void {
    this.limit += PAGE;
    this.refresh();
  }

  set inView(inView: boolean) {
    this.isInView = inView;
    if (inView) this.refresh();
  }

  private async read(): Promise<void> {
    const tick = this.poll.state;
    try {
      const list = await this.hub.jobList(this.limit, [...this.kept]);
      if (this.isInView) await addOwnUse(list);
      // A refresh has begun a later reading.
      if (this.poll.state !== tick) return;
      [this.list, this.stale] = [list, false];
      this.tell(list);
      const isBusy = list.groups.some(({ counts }) => counts.waiting || counts.running);
      const interval =
        this.isInView && !document.hidden ? WATCHED_MS : isBusy ? OFTEN_MS : SELDOM_MS;
      this.poll.frequency = { ...this.poll.frequency, interval };
    } catch (error) {
      this.stale = true;
      if (!this.list && error instanceof HubError && error.status === 403) this.poll.dispose();
      throw error;
    } finally {
      this.changed.emit();
    }
  }

  private tell({ endings, news }: JobList): void {
    announce([...endings, ...news]);
    showLowBudgets(news);
    // A tab that nobody sees leaves them to one that somebody does.
    for (const { id, message, succeeded } of document.hidden ? [] : endings) {
      if (!isFirstTime(SHOWN, id)) continue;
      const actions = [{ label: "Show jobs", callback: () => this.wanted.emit() }];
      Notification.emit(message, succeeded ? "success" : "warning", { autoClose: false, actions });
    }
  }
}

/** Where the hub has no measure of a job's GPUs, take the one that the job itself has written. */
async function addOwnUse({ groups }: JobList): Promise<void> {
  const all = groups.flatMap(({ jobs }) => jobs);
  const unmeasured = all.filter(({ state, gpus, use }) => state === "running" && gpus && !use);
  if (!unmeasured.length) return;
  const found = await askServer("use", { ids: unmeasured.map(({ id }) => id) }).catch(() => null);
  for (const job of unmeasured) job.use = found?.[job.id] ?? null;
}
