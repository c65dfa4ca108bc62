/** Background jobs in the application: their commands, and the places where those are offered. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ICommandPalette } from "@jupyterlab/apputils";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import type { IDocumentWidget } from "@jupyterlab/docregistry";
import type { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { LabIcon, ToolbarButton } from "@jupyterlab/ui-components";
import { perform } from "./actions";
import { confirm } from "./dialogs";
import type { Documents } from "./documents";
import { type Hub, reason } from "./hub";
import { type Controls, JobPanel } from "./job-panel";
import { askServer, Jobs } from "./jobs";
import { RunDialog } from "./run-dialog";
import type { Watch } from "./watch";

const RUN = "gpu-spawner:run-in-background";
const SHOW = "gpu-spawner:show-jobs";
const LABEL = "Run in the background";
const RUNNABLE = /\.(ipynb|py|sh|[Rr]|jl)$/;

const icon = new LabIcon({
  name: "gpu-spawner:jobs",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M3 4h17v2H3zm0 5h17v2H3zm0 5h9v2H3zm0 5h9v2H3zm12-6 8 4.5-8 4.5z"/>
  </svg>`,
});

interface Parts {
  app: JupyterFrontEnd;
  manager: IDocumentManager;
  browsers: IFileBrowserFactory | null;
  palette: ICommandPalette | null;
  hub: Hub;
  watch: Watch;
  documents: Documents;
}

/** Nothing shows until the hub has said that this user may run jobs, and has listed them. */
export function addJobs(parts: Parts): void {
  const { app, manager, browsers, palette, hub, watch, documents } = parts;
  const { commands, shell } = app;
  const jobs = new Jobs(hub);
  const panel = new JobPanel(jobs, controls(parts, jobs));
  panel.title.icon = icon;

  watch.changed.connect((_, { status }) => status.runs_jobs && jobs.start());
  watch.ended.connect(() => jobs.stop());
  jobs.wanted.connect(() => shell.activateById(panel.id));
  const offered = new Promise<void>((resolve) =>
    jobs.changed.connect(() => jobs.list && resolve()),
  );
  void offered.then(() => shell.add(panel, "left", { rank: 250 }));
  document.addEventListener("visibilitychange", () => document.hidden || jobs.refresh());

  /** The file browser's selection, or else the document that is in front. */
  const target = ({ selected }: { selected?: unknown }): string | undefined => {
    const [first, second] = selected
      ? (browsers?.tracker.currentWidget?.selectedItems() ?? [])
      : [];
    const current = shell.currentWidget && manager.contextForWidget(shell.currentWidget);
    const path = selected ? !second && first?.path : current?.path;
    return path && RUNNABLE.test(path) ? path : undefined;
  };
  const run = async (path?: string) => {
    if (!path || !(await new RunDialog(path, hub, documents).launch()).button.accept) return;
    shell.activateById(panel.id);
    jobs.refresh();
  };
  commands.addCommand(RUN, {
    label: LABEL,
    icon: icon.bindprops({ stylesheet: "menuItem" }),
    isVisible: (args) => Boolean(jobs.list && target(args)),
    execute: (args) => run(target(args)),
  });
  commands.addCommand(SHOW, {
    label: "Show background jobs",
    isVisible: () => Boolean(jobs.list),
    execute: () => shell.activateById(panel.id),
  });

  for (const command of [RUN, SHOW]) palette?.addItem({ command, category: "Hub" });
  const selector = '.jp-DirListing-item[data-isdir="false"]';
  app.contextMenu.addItem({ command: RUN, args: { selected: true }, selector, rank: 3 });
  app.contextMenu.addItem({ command: RUN, selector: ".jp-FileEditor", rank: 30 });
  app.docRegistry.addWidgetExtension("Notebook", {
    createNew: ({ toolbar }: IDocumentWidget, context) => {
      const button = new ToolbarButton({
        icon,
        tooltip: LABEL,
        onClick: () => void run(context.path),
      });
      void offered.then(
        () =>
          button.isDisposed ||
          toolbar.insertBefore("cellType", RUN, button) ||
          toolbar.addItem(RUN, button),
      );
      return button;
    },
  });
}

function controls({ app, manager, hub, watch, documents }: Parts, jobs: Jobs): Controls {
  return {
    async cancel(first, last) {
      const label = first === last ? `Cancel job ${first}` : `Cancel jobs ${first} to ${last}`;
      const question = "What is running is stopped. The files that it has written stay.";
      if (!(await confirm({ label }, question, "Go back"))) return "";
      const refusal = await hub.cancel(first, last).then(() => "", reason);
      jobs.refresh();
      return refusal;
    },
    async open(pathInHome) {
      try {
        const { path } = await askServer("document", { path: pathInHome });
        // The job may have written more since it was last opened.
        const context = manager.findWidget(path)?.context;
        if (context && !context.model.dirty) await context.revert();
        // A kernel would change the notebook, and autosave would then compete with the job.
        const kernelPreference = { shouldStart: false, shouldReuse: false };
        await app.commands.execute("docmanager:open", { path, kernelPreference });
        return "";
      } catch (error) {
        return (error as Error).message;
      }
    },
    async perform(action) {
      const { message } = await perform(action, hub, documents);
      watch.refresh();
      return message ?? "";
    },
  };
}
