/** Saves a server's open documents. Notebook 7 opens each in a browser tab of its own. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { DocumentRegistry } from "@jupyterlab/docregistry";

const ROLL_CALL_MS = 1_000;
const SAVE_TIMEOUT_MS = 30_000;

/** What tabs tell each other: a request to save, and the progress of each document. */
type Message = "save" | { path: string; saved: boolean };

export class Documents {
  private readonly tabs: BroadcastChannel;
  private readonly saving = new Map<DocumentRegistry.Context, Promise<void>>();
  // JupyterLab shows a dialog for each failure, so only the user's own action tries these again.
  private readonly failed = new WeakSet<DocumentRegistry.Context>();

  constructor(
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly manager: IDocumentManager,
    server: string,
  ) {
    this.tabs = new BroadcastChannel(`gpu-spawner-documents:${server}`);
    this.tabs.addEventListener("message", ({ data }: MessageEvent<Message>) => {
      if (data === "save") this.saveForAnotherTab();
    });
  }

  /** The paths in this tab that have unsaved changes. */
  unsaved(): string[] {
    return this.dirty().map(({ path }) => path);
  }

  /** Save this tab's documents, except those whose last save failed. */
  async autosave(): Promise<void> {
    const contexts = this.dirty().filter((context) => !this.failed.has(context));
    await Promise.all(contexts.map((context) => this.save(context)));
  }

  /** Save in every tab of this server, and return the paths that are still not saved. */
  async saveEverywhere(): Promise<string[]> {
    const elsewhere = new Set<string>();
    const listen = ({ data }: MessageEvent<Message>) => {
      if (data !== "save") data.saved ? elsewhere.delete(data.path) : elsewhere.add(data.path);
    };
    this.tabs.addEventListener("message", listen);
    this.tell("save");
    await Promise.all(this.dirty().map((context) => this.save(context)));
    const deadline = Date.now() + SAVE_TIMEOUT_MS;
    do {
      await new Promise((resolve) => setTimeout(resolve, ROLL_CALL_MS));
    } while (elsewhere.size && Date.now() < deadline);
    this.tabs.removeEventListener("message", listen);
    return [...new Set([...this.unsaved(), ...elsewhere])];
  }

  private saveForAnotherTab(): void {
    for (const context of this.dirty()) {
      const { path } = context;
      this.tell({ path, saved: false });
      void this.save(context).then(() => this.tell({ path, saved: !this.failed.has(context) }));
    }
  }

  private tell(message: Message): void {
    this.tabs.postMessage(message);
  }

  /** A second save during the first would take the first's write for somebody else's. */
  private save(context: DocumentRegistry.Context): Promise<void> {
    const saving =
      this.saving.get(context) ??
      context
        .save()
        .then(
          () => void this.failed.delete(context),
          () => void this.failed.add(context),
        )
        .finally(() => this.saving.delete(context));
    this.saving.set(context, saving);
    return saving;
  }

  private dirty(): DocumentRegistry.Context[] {
    const contexts = new Set<DocumentRegistry.Context>();
    for (const widget of this.shell.widgets("main")) {
      const context = this.manager.contextForWidget(widget);
      if (context?.model.dirty) contexts.add(context);
    }
    return [...contexts];
  }
}
