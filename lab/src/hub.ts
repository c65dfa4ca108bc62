/** The hub's REST routes, called with the token that the hub gave this tab. */

import { PageConfig, URLExt } from "@jupyterlab/coreutils";
import type { Action, Ending, ServerStatus } from "./status";

const READ_TIMEOUT_MS = 15_000;

export class HubError extends Error {
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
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

  /** Tells this server from the others that the browser has open. */
  readonly server = [
    // `hubUser` is whoever is looking, which on a shared server is not its owner.
    PageConfig.getOption("hubServerUser") || PageConfig.getOption("hubUser"),
    PageConfig.getOption("hubServerName"),
  ]
    .map(encodeURIComponent)
    .join("/");

  private readonly headers = { Authorization: `token ${PageConfig.getToken()}` };

  status(): Promise<ServerStatus> {
    return this.call(this.route("api/gpu/server"), {
      headers: this.headers,
      signal: AbortSignal.timeout(READ_TIMEOUT_MS),
    });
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

  /** The hub is on another origin where each user has a subdomain. */
  url(path: string): URL {
    return new URL(path, PageConfig.getOption("hubHost") || location.origin);
  }

  private route(name: string): string {
    return `${URLExt.join(PageConfig.getOption("hubPrefix"), name)}/${this.server}`;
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
    throw new HubError(body?.message ?? response.statusText, response.status);
  }
}
