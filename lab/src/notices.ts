/** What is shown in JupyterLab's own notifications: the notices of a start, and low budgets. */

import { Notification } from "@jupyterlab/apputils";
import { isFirstTime } from "./notifications";
import type { ServerNotification, ServerStatus } from "./status";

const SHOWN_FOR = "gpu-spawner-notices";
const BUDGETS_SHOWN = "gpu-spawner-budgets";

/**
 * Once in each tab for each run, which `ending_url` names. The progress page is left too soon for
 * them to be read, so they stay until they are closed.
 */
export function showNotices({ notices, ending_url }: ServerStatus): void {
  if (!notices.length || sessionStorage.getItem(SHOWN_FOR) === ending_url) return;
  sessionStorage.setItem(SHOWN_FOR, ending_url);
  for (const notice of notices) Notification.info(notice, { autoClose: false });
}

/** Once in each browser. A tab that nobody sees leaves them to one that somebody does. */
export function showLowBudgets(news: ServerNotification[]): void {
  for (const { id, kind, message } of document.hidden ? [] : news) {
    if (kind === "budget" && isFirstTime(BUDGETS_SHOWN, id)) {
      Notification.warning(message, { autoClose: false });
    }
  }
}
