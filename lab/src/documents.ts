/** Saves a server's open documents. Notebook 7 opens each in a browser tab of its own. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { DocumentRegistry } from "@jupyterlab/docregistry";
import { Signal } from "@lumino/signaling";
import { withoutDialogs } from "./dialogs";

type Context = DocumentRegistry.Context;

const ROLL_CALL_MS = 1_000;
const SAVE_TIMEOUT_MS = 30_000;

/** What tabs tell each other: a request to save, and the progress of each document. */
type Message = { save: string | null } | { path: string; saved: boolean };

export interface Failure {
  path: string;
  /** What the server answered, or null if the file on disk is newer than the document. */
  error: string | null;
}

export class Documents {
  /** What `unsaved` or `failures` return may have changed. */
  readonly changed = new Signal<this, void>(this);
  /** A document was saved, by us or by the user. */
  readonly saved = new Signal<this, void>(this);

  private readonly tabs: BroadcastChannel;
  private readonly saving = new Map<Context, Promise<void>>();
  /** A failure holds only until the document is saved or reloaded, which changes its version. */
  private readonly failed = new WeakMap<Context, Pick<Failure, "error"> & { version?: string }>();

  constructor(
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly manager: IDocumentManager,
    server: string,
  ) {
    this.tabs = new BroadcastChannel(`gpu-spawner-documents:${server}`);
    this.tabs.addEventListener("message", ({ data }: MessageEvent<Message>) => {
      if ("save" in data) this.saveForAnotherTab(data.save);
    });
  }

  /** The paths in this tab that have unsaved changes. */
  unsaved(only: string | null = null): string[] {
    return this.dirty(only).map(({ path }) => path);
  }

  /** The documents in this tab that we could not save, and that are still not saved. */
  failures(): Failure[] {
    return this.dirty().flatMap((context) => this.failure(context) ?? []);
  }

  /** Save this tab's documents. No save opens a dialog, or overwrites a newer file. */
  async save(only: string | null = null): Promise<void> {
    await Promise.all(this.dirty(only).map((context) => this.saveOne(context)));
  }

  /** Save again those that failed. */
  retry(): void {
    for (const context of this.dirty()) if (this.failure(context)) void this.saveOne(context);
  }

  /** Save in every tab of this server, and return the paths that are still not saved. */
  async saveEverywhere(only: string | null = null): Promise<string[]> {
    const elsewhere = new Set<string>();
    const listen = ({ data }: MessageEvent<Message>) => {
      if ("path" in data) data.saved ? elsewhere.delete(data.path) : elsewhere.add(data.path);
    };
    this.tabs.addEventListener("message", listen);
    this.tell({ save: only });
    await this.save(only);
    const deadline = Date.now() + SAVE_TIMEOUT_MS;
    do {
      await new Promise((resolve) => setTimeout(resolve, ROLL_CALL_MS));
    } while (elsewhere.size && Date.now() < deadline);
    this.tabs.removeEventListener("message", listen);
    return [...new Set([...this.unsaved(only), ...elsewhere])];
  }

  private saveForAnotherTab(only: string | null): void {
    for (const context of this.dirty(only)) {
      const { path } = context;
      this.tell({ path, saved: false });
      void this.saveOne(context).then(() => this.tell({ path, saved: !context.model.dirty }));
    }
  }

  private tell(message: Message): void {
    this.tabs.postMessage(message);
  }

  private failure(context: Context): Failure | null {
    const failed = this.failed.get(context);
    const holds = failed && failed.version === context.contentsModel?.last_modified;
    return holds ? { path: context.path, error: failed.error } : null;
  }

  private async saveOne(context: Context): Promise<void> {
    // Only the user can choose between two versions. A save during their Revert would undo it.
    if (this.failure(context)?.error === null) return;
    // A second save during the first would take the first's write for somebody else's.
    const saving =
      this.saving.get(context) ?? this.attempt(context).finally(() => this.saving.delete(context));
    this.saving.set(context, saving);
    return saving;
  }

  /**
   * JupyterLab has no way to save without its dialogs. "File Changed" names the path, and
   * "File Save Error" comes with the state "failed".
   */
  private async attempt(context: Context): Promise<void> {
    const { model } = context;
    const version = context.contentsModel?.last_modified;
    let refused = false;
    let edited = false;
    const listener = {};
    context.saveState.connect((_, state) => {
      refused = state === "failed";
    }, listener);
    model.contentChanged.connect(() => {
      edited = true;
    }, listener);
    try {
      await withoutDialogs(
        ({ node }) => refused || Boolean(node.textContent?.includes(context.path)),
        () => context.save(),
      );
      // Older versions of JupyterLab count what is typed during a save as saved.
      if (edited) model.dirty = true;
    } catch (error) {
      this.failed.set(context, { version, error: refused ? (error as Error).message : null });
    } finally {
      Signal.disconnectReceiver(listener);
      this.changed.emit();
    }
  }

  /** `only` is the path of the one document that is of interest, if there is such. */
  private dirty(only: string | null = null): Context[] {
    const contexts = new Set<Context>();
    for (const widget of this.shell.widgets("main")) {
      const context = this.manager.contextForWidget(widget);
      if (!context) continue;
      this.follow(context);
      if (context.model.dirty && (only ?? context.path) === context.path) contexts.add(context);
    }
    return [...contexts];
  }

  /** A signal ignores a second connection of the same method. */
  private follow({ model, fileChanged, pathChanged, disposed, saveState }: Context): void {
    for (const signal of [model.stateChanged, fileChanged, pathChanged, disposed]) {
      signal.connect(this.onChange, this);
    }
    saveState.connect(this.onSaveState, this);
  }

  private onChange(): void {
    // A document that is being closed is still in the shell.
    queueMicrotask(() => this.changed.emit());
  }

  private onSaveState(_: Context, state: DocumentRegistry.SaveState): void {
    if (state === "completed") this.saved.emit();
  }
}
