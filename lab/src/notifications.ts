/** Browser notifications, for a user who is looking at something else. */

import type { ServerNotification } from "./status";

// The hub's own pages keep the same record, so only one tab shows each notification.
const TOLD = "gpu-spawner-told";
// A budget stays low for weeks, in which other notifications would push it out of that record.
const TOLD_OF_BUDGETS = "gpu-spawner-told-of-budgets";
const REMEMBERED = 50;

// A page that is not served over HTTPS may have no such API.
const permission = () => window.Notification?.permission;

export function canAsk(): boolean {
  return permission() === "default";
}

export function announce(notifications: ServerNotification[]): void {
  if (permission() !== "granted") return;
  for (const { id, kind, message } of notifications) {
    if (!isFirstTime(kind === "budget" ? TOLD_OF_BUDGETS : TOLD, id)) continue;
    // Two tabs may get here at once. The browser shows one notification for each tag.
    new Notification("JupyterHub", { body: message, tag: id }).onclick = () => window.focus();
  }
}

/** Add `id` to a record that this browser's tabs share, and return whether it was missing. */
export function isFirstTime(record: string, id: string): boolean {
  const known: string[] = JSON.parse(localStorage.getItem(record) ?? "[]");
  if (known.includes(id)) return false;
  localStorage.setItem(record, JSON.stringify([...known, id].slice(-REMEMBERED)));
  return true;
}
