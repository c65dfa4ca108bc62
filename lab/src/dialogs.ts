/** The modal dialogs. Each follows the user's own click, or the end of the server. */

import { Dialog, showDialog } from "@jupyterlab/apputils";
import type { Action, Ending } from "./account";

/** Enter cancels, so that no stray key restarts a kernel. */
export async function confirm({ label }: Action, question: string): Promise<boolean> {
  const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label })];
  const { button } = await showDialog({ title: label, body: question, buttons, defaultButton: 0 });
  return button.accept;
}

/** Keep the user from making edits that a restart would lose, until `work` is done. */
export async function blockWhile<T>({ label }: Action, work: Promise<T>): Promise<T> {
  const body = "Waiting for the hub. Your server may take a minute to restart.";
  const dialog = new Dialog({ title: label, body, buttons: [], hasClose: false });
  void dialog.launch();
  try {
    return await work;
  } finally {
    dialog.reject();
  }
}

/** Return whether the user wants to start the server again. */
export async function tellEnding({ message }: Ending, unsaved: string[]): Promise<boolean> {
  // Dialogs queue, and JupyterLab's own "Server unavailable" may be open. It gives no reason.
  Dialog.tracker.forEach((dialog) => {
    dialog.reject();
  });
  const advice = unsaved.length
    ? ` Changes to ${unsaved.join(", ")} are not saved. Keep this tab open, start the server again, and then save them.`
    : "";
  const { button } = await showDialog({
    title: "Your server has stopped",
    body: message + advice,
    buttons: [Dialog.cancelButton({ label: "Dismiss" }), Dialog.okButton({ label: "Start again" })],
    defaultButton: 0,
  });
  return button.accept;
}
