/** The hub's REST routes, called with the token that the hub gave this tab. */

import { PageConfig, URLExt } from "@jupyterlab/coreutils";
import type { Job, JobForm, JobList, Options } from "./jobs";
import type { Action, Ending, ServerStatus } from "./status";

const READ_TIMEOUT_MS = 15_000;

export class HubError extends Error {
  constructor(
    message: string,
    readonly status: number,
    /** Whether it is the hub that answered, and not a proxy in front of it. */
    readonly isOwn: boolean,
  ) {
    super(message);
  }
}

/** A refusal in its own words. Any other failure has none that would help the user. */
export function reason(error: unknown): string {
  const refused = error instanceof HubError && error.isOwn && error.status !== 500;
  return refused ? error.message : "The hub did not answer. Try again in a moment.";
}

export interface Outcome {
  message?: string;
  /** Where the tab should go, when the action has restarted its server. */
  next?: string | null;
}

export class Hub {
  /** Null for a server that no hub started. */
  static ofThisPage(): Hub | null {
    return PageConfig.getOption("hubPrefix") ? new Hub() : null;
  }

  // `hubUser` is whoever is looking, which on a shared server is not its owner.
  private readonly user = encodeURIComponent(
    PageConfig.getOption("hubServerUser") || PageConfig.getOption("hubUser"),
  );
  private readonly serverName = encodeURIComponent(PageConfig.getOption("hubServerName"));
  /** Tells this server from the others that the browser has open. */
  readonly server = `${this.user}/${this.serverName}`;

  private readonly headers = { Authorization: `token ${PageConfig.getToken()}` };

  status(): Promise<ServerStatus> {
    return this.read(this.route("api/gpu/server"));
  }

  jobForm(options: Options, spare: boolean): Promise<JobForm> {
    return this.read(this.route("api/gpu/job-form"), { options, spare });
  }

  /** `kept` has the ids of jobs that are to be listed whatever the limit. */
  jobList(limit: number, kept: number[]): Promise<JobList> {
    return this.read(this.route("api/gpu/job-panel"), { limit, kept });
  }

  submit(body: string): Promise<Job[]> {
    const init = { method: "POST", headers: this.headers, body };
    return this.call(`${this.jobs}?server=${this.serverName}`, init);
  }

  cancel(first: number, last: number): Promise<Job[]> {
    const init = { method: "DELETE", headers: this.headers };
    return this.call(`${this.jobs}?ids=${first}-${last}`, init);
  }

  ending(path: string): Promise<Ending> {
    return this.call(path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
  }

  act(action: Action): Promise<Outcome> {
    return this.call(action.url, { method: "POST", headers: this.headers });
  }

  spawnPage(): URL {
    return this.url(this.route("spawn").replace(/\/$/, ""));
  }

  runsPage(): URL {
    return this.url(URLExt.join(PageConfig.getOption("hubPrefix"), "gpus/runs"));
  }

  /** The hub is on another origin where each user has a subdomain. */
  url(path: string): URL {
    return new URL(path, PageConfig.getOption("hubHost") || location.origin);
  }

  private route(name: string): string {
    return `${URLExt.join(PageConfig.getOption("hubPrefix"), name)}/${this.server}`;
  }

  private get jobs(): string {
    return `${URLExt.join(PageConfig.getOption("hubPrefix"), "api/gpus/users")}/${this.user}/jobs`;
  }

  private read<T>(path: string, query?: object): Promise<T> {
    const search = query ? `?query=${encodeURIComponent(JSON.stringify(query))}` : "";
    const signal = AbortSignal.timeout(READ_TIMEOUT_MS);
    return this.call(path + search, { headers: this.headers, signal });
  }

  private async call<T>(path: string, init: RequestInit): Promise<T> {
    const response = await fetch(this.url(path), {
      ...init,
      credentials: "omit",
      cache: "no-store",
    });
    if (response.ok) {
      return response.status === 204 ? ({} as T) : response.json();
    }
    // A proxy that cannot reach the hub answers with a page, not with JSON.
    const body = await response.json().catch(() => null);
    throw new HubError(body?.message ?? response.statusText, response.status, Boolean(body));
  }
}
