/** The plugin: it puts the parts together, and gives them a place in the application. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IDocumentManager } from "@jupyterlab/docmanager";
import { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { IStatusBar } from "@jupyterlab/statusbar";
import { Widget } from "@lumino/widgets";
import { ConnectionLostDialog } from "./dialogs";
import { Documents } from "./documents";
import { Hub } from "./hub";
import { addJobs } from "./job-commands";
import { Presenter } from "./presenter";
import { Watch } from "./watch";

const ID = "gpu-spawner-lab:plugin";
const TOGGLE = "gpu-spawner:toggle-details";

function activate(
  app: JupyterFrontEnd,
  manager: IDocumentManager,
  statusBar: IStatusBar | null,
  palette: ICommandPalette | null,
  browsers: IFileBrowserFactory | null,
): void {
  const hub = Hub.ofThisPage();
  if (!hub) return;

  const watch = new Watch(hub);
  const documents = new Documents(app.shell, manager, hub.server);
  const connectionLost = new ConnectionLostDialog(app.serviceManager);
  const presenter = new Presenter(hub, watch, documents, connectionLost);
  const { item, card } = presenter;

  if (statusBar) {
    // The bar shows and hides its items itself, as `isActive` tells it to.
    statusBar.registerStatusItem(ID, {
      item,
      align: "right",
      isActive: () => presenter.hasSomethingToShow,
      activeStateChanged: presenter.changed,
    });
  } else {
    // Notebook 7 has no status bar.
    app.shell.add(item, "top", { rank: 10_001 });
    card.addClass("gpu-card-top");
  }
  Widget.attach(card, document.body);

  app.commands.addCommand(TOGGLE, {
    label: "Show or Hide GPU Details",
    isVisible: () => presenter.hasSomethingToShow,
    execute: () => presenter.toggle(),
  });
  palette?.addItem({ command: TOGGLE, category: "Hub" });
  addJobs({ app, manager, browsers, palette, hub, watch, documents });

  app.serviceManager.connectionFailure.connect(() => watch.refresh());
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) watch.refresh();
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: "Shows the server's GPU, warns before a stop, and runs jobs in the background.",
  autoStart: true,
  requires: [IDocumentManager],
  optional: [IStatusBar, ICommandPalette, IFileBrowserFactory],
  activate,
};

export default plugin;
