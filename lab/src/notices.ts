/** The notices of a server's start. The progress page is left too soon for them to be read. */

import { Notification } from "@jupyterlab/apputils";
import type { ServerStatus } from "./status";

const SHOWN_FOR = "gpu-spawner-notices";

/** Once in each tab for each run, which `ending_url` names. They stay until they are closed. */
export function showNotices({ notices, ending_url }: ServerStatus): void {
  if (!notices.length || sessionStorage.getItem(SHOWN_FOR) === ending_url) return;
  sessionStorage.setItem(SHOWN_FOR, ending_url);
  for (const notice of notices) Notification.info(notice, { autoClose: false });
}
