/** Decides what the user sees and what is saved, as the status changes. */

import { Signal } from "@lumino/signaling";
import { Widget } from "@lumino/widgets";
import { perform } from "./actions";
import { Card } from "./card";
import type { ConnectionLostDialog } from "./dialogs";
import type { Documents } from "./documents";
import type { Hub } from "./hub";
import { showLowBudgets, showNotices } from "./notices";
import { announce, canAsk } from "./notifications";
import type { Action, Ending } from "./status";
import type { Reading, Watch } from "./watch";
import * as words from "./words";

// Edits made during a warning are saved too. A hidden tab's timers may run only once a minute.
const LAST_SECONDS = 90;
const STALE = "The hub is not answering, so this may be out of date.";
const RELOAD = "This tab cannot warn you of the next stop until you reload it.";

export class Presenter {
  readonly item = new Widget({ node: document.createElement("button") });
  readonly card = new Card();
  readonly changed = new Signal<this, void>(this);
  hasSomethingToShow = false;

  /** What the card last opened for. If the user closes it, it stays closed until this changes. */
  private occasion = "";
  private hadPlace = false;
  private phase: "running" | "stopped" | "restarted" = "running";
  private unsavedAtStop: string[] = [];
  private acting: Promise<boolean> = Promise.resolve(false);

  constructor(
    private readonly hub: Hub,
    private readonly watch: Watch,
    private readonly documents: Documents,
    private readonly connectionLost: ConnectionLostDialog,
  ) {
    this.item.id = "gpu-status";
    this.item.node.onclick = () => this.toggle();
    this.item.hide();
    this.card.notifyButton.onclick = () => {
      void Notification.requestPermission().then(() => watch.refresh());
    };
    // In a new tab, since this one may hold changes that are not saved.
    this.card.startButton.onclick = () => window.open(hub.spawnPage());
    this.card.runsButton.onclick = () => window.open(hub.runsPage());
    this.card.chosen.connect((_, action) => {
      this.acting = this.act(action);
    });
    watch.changed.connect((_, reading) => this.show(reading));
    watch.ended.connect((_, ending) => void this.end(ending));
    documents.changed.connect(() => this.showUnsaved());
    documents.saved.connect(() => {
      if (this.phase === "stopped") this.showRunningAgain();
    });
  }

  toggle(): void {
    this.card.isHidden ? this.card.show() : this.card.dismiss();
    this.card.node.focus();
  }

  private show({ status, stale }: Reading): void {
    const { warning, place, now } = status;
    const occasion = warning?.cause ?? (place?.turn_until ? "turn" : "");
    const isNew = occasion !== this.occasion;
    // The status bar's item goes with the place, so only the card can say why it was lost.
    const lostPlace = this.hadPlace && !place && status.state === "running";
    this.occasion = occasion;
    this.hadPlace = Boolean(place);

    const summary = words.summary(status);
    this.setStatus(summary && stale ? `${summary} (out of date)` : summary, Boolean(occasion));
    this.card.display({
      heading: words.heading(status),
      explanation: words.explanation(status) + (stale ? ` ${STALE}` : ""),
      facts: words.facts(status),
      budgets: status.budgets.map(({ message }) => message),
      actions: status.actions,
      urgent: Boolean(occasion),
    });
    this.card.notifyButton.hidden = !canAsk();
    if ((isNew && occasion) || lostPlace) {
      this.card.say("");
      this.card.show();
    }
    const imminent = warning !== null && warning.at - now < LAST_SECONDS;
    if (imminent || (warning && isNew)) {
      void this.documents.save();
    } else {
      this.documents.retry();
    }
    this.connectionLost.suppressed = imminent || status.state === "stopping";
    announce(status.news);
    showNotices(status);
    showLowBudgets(status.news);
  }

  private showUnsaved(): void {
    const { phase, documents } = this;
    if (phase === "running") {
      this.card.showUnsaved(documents.failures().map(words.notSaved));
      return;
    }
    // After a restart, new edits are JupyterLab's business, but the earlier ones are still named.
    const named = (path: string) => phase === "stopped" || this.unsavedAtStop.includes(path);
    this.unsavedAtStop = documents.unsaved().filter(named);
    this.card.showUnsaved(words.notSavedAtStop(this.unsavedAtStop, phase === "stopped"));
  }

  private setStatus(text: string, urgent: boolean): void {
    this.hasSomethingToShow = Boolean(text);
    this.item.node.textContent = text;
    this.item.toggleClass("gpu-urgent", urgent);
    this.item.setHidden(!text);
    this.changed.emit();
  }

  /** Return whether this tab is leaving for another page. */
  private async act(action: Action): Promise<boolean> {
    this.card.busy = true;
    this.card.say("");
    try {
      const { message, next } = await perform(action, this.hub, this.documents);
      this.card.say(message ?? "");
      if (next) location.assign(this.hub.url(next));
      return Boolean(next);
    } finally {
      this.card.busy = false;
      this.watch.refresh();
    }
  }

  private async end({ message }: Ending): Promise<void> {
    this.connectionLost.suppressed = true;
    if (await this.acting) return;
    this.phase = "stopped";
    this.setStatus("Server stopped", true);
    this.showWithoutStatus("Your server has stopped", message);
    this.card.startButton.hidden = this.card.runsButton.hidden = false;
    this.card.show();
  }

  /** The hub revoked this tab's token at the stop, so only a save can show that it is over. */
  private showRunningAgain(): void {
    this.phase = "restarted";
    this.connectionLost.suppressed = false;
    this.setStatus("Reload to see your GPU", true);
    this.showWithoutStatus("Your server is running again", RELOAD);
    this.card.startButton.hidden = this.card.runsButton.hidden = true;
  }

  private showWithoutStatus(heading: string, explanation: string): void {
    this.card.display({ heading, explanation, facts: [], budgets: [], actions: [], urgent: true });
    this.card.say("");
    this.card.notifyButton.hidden = true;
    this.showUnsaved();
  }
}
