/** Carries out one of the actions that the hub offers. */

import { blockWhile, confirm } from "./dialogs";
import type { Documents } from "./documents";
import { type Hub, type Outcome, reason } from "./hub";
import type { Action } from "./status";

// Any other action may restart the server, including one that a later hub adds.
const LEAVE_IT_RUNNING = new Set(["keep", "extend", "leave"]);

/** The outcome of a refusal says why, and that of a cancelled action is empty. */
export async function perform(action: Action, hub: Hub, documents: Documents): Promise<Outcome> {
  if (action.confirm && !(await confirm(action, action.confirm))) return {};
  if (LEAVE_IT_RUNNING.has(action.name)) return ask(action, hub);

  const unsaved = await documents.saveEverywhere();
  const loss = `Changes to ${unsaved.join(", ")} could not be saved, and will be lost. Go on anyway?`;
  if (unsaved.length && !(await confirm(action, loss))) return {};
  return blockWhile(action, ask(action, hub));
}

async function ask(action: Action, hub: Hub): Promise<Outcome> {
  try {
    return await hub.act(action);
  } catch (error) {
    return { message: reason(error) };
  }
}
