/**
 * Modal dialogs. One takes the keyboard, and a typed space then presses its default button. So ours
 * only follow the user's own click, and those that we would make JupyterLab open are cancelled.
 */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, showDialog } from "@jupyterlab/apputils";
import type { Action } from "./status";

/** Enter cancels, so that no stray key restarts a kernel. */
export async function confirm(
  { label }: Pick<Action, "label">,
  question: string,
  decline = "Cancel",
): Promise<boolean> {
  const buttons = [Dialog.cancelButton({ label: decline }), Dialog.warnButton({ label })];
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

/** Cancel the `unwanted` dialogs that are made while `work` runs, before they are shown. */
export async function withoutDialogs(
  unwanted: (dialog: Dialog<unknown>) => boolean,
  work: () => Promise<void>,
): Promise<void> {
  const disconnect = beforeEachDialog((dialog) => {
    if (unwanted(dialog)) dialog.reject();
  });
  try {
    await work();
  } finally {
    disconnect();
  }
}

/** JupyterLab's "Server unavailable", which gives no reason and comes back every few seconds. */
export class ConnectionLostDialog {
  private dialog: Dialog<unknown> | null = null;
  private isSuppressed = false;

  constructor({ connectionFailure }: JupyterFrontEnd["serviceManager"]) {
    // The dialog is made by another listener to this signal, which may run before or after ours.
    let failing = false;
    connectionFailure.connect(() => {
      failing = true;
      setTimeout(() => {
        failing = false;
      });
    });
    beforeEachDialog((dialog) => {
      if (!failing) return;
      this.dialog = dialog;
      if (this.isSuppressed) dialog.reject();
    });
  }

  set suppressed(suppressed: boolean) {
    this.isSuppressed = suppressed;
    if (suppressed) this.dialog?.reject();
  }
}

/** Call `inspect` between each dialog's launch and its display. Returns what ends that. */
function beforeEachDialog(inspect: (dialog: Dialog<unknown>) => void): () => void {
  // A dialog joins the tracker as it is constructed, and is attached in a later microtask than this.
  const added = (_: unknown, dialog: Dialog<unknown>) => queueMicrotask(() => inspect(dialog));
  Dialog.tracker.widgetAdded.connect(added);
  return () => Dialog.tracker.widgetAdded.disconnect(added);
}
