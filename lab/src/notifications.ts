/** Browser notifications, for a user who is looking at something else. */

import type { News } from "./account";

// The hub's own pages keep the same record, so that news is told once however many tabs are open.
const TOLD = "gpu-spawner-told";
const REMEMBERED = 50;

// A page that is not served over HTTPS may have no such API.
const permission = () => window.Notification?.permission;

export function canAsk(): boolean {
  return permission() === "default";
}

export function announce(news: News[]): void {
  if (permission() !== "granted") return;
  for (const { id, message } of news) {
    const told: string[] = JSON.parse(localStorage.getItem(TOLD) ?? "[]");
    if (told.includes(id)) continue;
    localStorage.setItem(TOLD, JSON.stringify([...told, id].slice(-REMEMBERED)));
    // Two tabs may get here at once. The browser shows one notification for each tag.
    new Notification("JupyterHub", { body: message, tag: id }).onclick = () => window.focus();
  }
}
