/** Follows the hub's account of this server, until the server has stopped. */

import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import { type Account, type Ending, isOver } from "./account";
import { type Hub, HubError } from "./hub";

const OFTEN_MS = 5_000;
const SELDOM_MS = 30_000;

export class Watch {
  readonly changed = new Signal<this, Account>(this);
  readonly ended = new Signal<this, Ending>(this);
  /** The last that the hub gave. */
  account: Account | null = null;
  /** Whether the hub has failed to answer since then. */
  stale = false;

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
    let account: Account;
    try {
      account = await this.hub.account();
    } catch (error) {
      return this.explain(error);
    }
    if (isOver(account)) {
      return this.end(account);
    }
    this.account = account;
    this.stale = false;
    const interval =
      account.gpus || account.place || account.ends_at || account.warning ? OFTEN_MS : SELDOM_MS;
    this.poll.frequency = { ...this.poll.frequency, interval };
    this.changed.emit(account);
  }

  /** Find out why the account cannot be read. This throws if the poll should back off. */
  private async explain(error: unknown): Promise<void> {
    if (!this.account) {
      if (error instanceof HubError && error.status === 404) {
        // This hub has another spawner.
        return this.poll.dispose();
      }
      throw error;
    }
    // The hub revokes this tab's token when the server stops.
    const ending = await this.hub.ending(this.account.ending_url).catch(() => null);
    if (ending && isOver(ending)) {
      return this.end(ending);
    }
    this.stale = true;
    this.changed.emit(this.account);
  }

  private end(ending: Ending): void {
    this.poll.dispose();
    this.ended.emit(ending);
  }
}
