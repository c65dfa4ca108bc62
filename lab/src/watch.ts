/** Follows this server's status, until it has stopped. */

import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import { type Hub, HubError } from "./hub";
import { type Ending, isOver, type ServerStatus } from "./status";

const OFTEN_MS = 5_000;
const SELDOM_MS = 30_000;

export interface Reading {
  status: ServerStatus;
  /** The hub is not answering, so this is its last status, with the clock moved on. */
  stale: boolean;
}

export class Watch {
  readonly changed = new Signal<this, Reading>(this);
  readonly ended = new Signal<this, Ending>(this);

  private last: { status: ServerStatus; at: number } | null = null;
  /** Whether it has never had a GPU, a limit or a place. Those go before a stop is complete. */
  private ordinary = true;

  // A warning matters most to a tab that nobody is looking at, so it never stands by.
  private readonly poll = new Poll({
    factory: () => this.read(),
    frequency: { interval: OFTEN_MS, backoff: true, max: SELDOM_MS },
    standby: "never",
  });

  constructor(private readonly hub: Hub) {}

  refresh(): void {
    void this.poll.refresh();
  }

  private async read(): Promise<void> {
    let status: ServerStatus;
    try {
      status = await this.hub.status();
    } catch (error) {
      return this.explain(error);
    }
    if (isOver(status)) {
      return this.end(status);
    }
    this.last = { status, at: Date.now() };
    const { state, gpus, place, ends_at } = status;
    this.ordinary &&= state === "running" && !(gpus || place || ends_at);
    const interval = this.ordinary ? SELDOM_MS : OFTEN_MS;
    this.poll.frequency = { ...this.poll.frequency, interval };
    this.changed.emit({ status, stale: false });
  }

  /** Find out why the status cannot be read. This throws if the poll should back off. */
  private async explain(error: unknown): Promise<void> {
    if (!this.last) {
      if (error instanceof HubError && error.status === 404) {
        // This hub has another spawner.
        return this.poll.dispose();
      }
      throw error;
    }
    const { status, at } = this.last;
    // The hub revokes this tab's token when the server stops.
    const ending = await this.hub.ending(status.ending_url).catch(() => null);
    if (ending && isOver(ending)) {
      return this.end(ending);
    }
    const now = status.now + (Date.now() - at) / 1000;
    const stale = ending?.state !== "stopping";
    this.changed.emit({ status: { ...status, ...(stale ? {} : ending), now, use: null }, stale });
  }

  private end(ending: Ending): void {
    this.poll.dispose();
    // With no reason to tell of an ordinary server, JupyterLab's own dialog does as well.
    if (ending.state === "ended" || !this.ordinary) this.ended.emit(ending);
  }
}
