/** What the hub says of one server. Times are seconds since the epoch, by the hub's clock. */

export type State =
  "stopped" | "waiting" | "starting" | "running" | "warned" | "stopping" | "ended";

/** All that the hub tells a tab whose token it has revoked. */
export interface Ending {
  state: State;
  message: string;
}

export interface ServerStatus extends Ending {
  now: number;
  gpus: { count: number; model: string } | null;
  use: Use | null;
  ends_at: number | null;
  warning: { cause: string; at: number; message: string } | null;
  place: {
    position: number | null;
    starts_by: number | null;
    expected: boolean;
    turn_until: number | null;
    message: string;
  } | null;
  /** How the server differs from what was asked for. */
  notices: string[];
  /** The one with the least left is first. */
  budgets: { summary: string; message: string }[];
  news: ServerNotification[];
  actions: Action[];
  runs_jobs: boolean;
  ending_url: string;
}

export interface Use {
  busy: number;
  memory_used: number | null;
  memory_total: number | null;
}

export interface ServerNotification {
  id: string;
  kind?: string;
  message: string;
}

export interface Action {
  name: string;
  label: string;
  url: string;
  confirm: string | null;
}

export function isOver({ state }: Ending): boolean {
  return state === "stopped" || state === "ended";
}
