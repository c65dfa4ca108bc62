/** Decides what the user sees and what is saved, as the account changes. */

import { Signal } from "@lumino/signaling";
import { Widget } from "@lumino/widgets";
import type { Action, Ending } from "./account";
import { perform } from "./actions";
import { Card } from "./card";
import { tellEnding } from "./dialogs";
import type { Documents } from "./documents";
import type { Hub } from "./hub";
import { showNotices } from "./notices";
import { announce, canAsk } from "./notifications";
import type { Reading, Watch } from "./watch";
import * as words from "./words";

// Edits made during a warning are saved too. A hidden tab's timers may run only once a minute.
const LAST_SECONDS = 90;
const STALE = "The hub is not answering, so this may be out of date.";

export class Presenter {
  readonly status = new Widget({ node: document.createElement("button") });
  readonly card = new Card();
  readonly changed = new Signal<this, void>(this);
  hasSomethingToShow = false;

  /** What the card last opened for. If the user closes it, it stays closed until this changes. */
  private occasion = "";
  private hadPlace = false;
  private acting: Promise<boolean> = Promise.resolve(false);

  constructor(
    private readonly hub: Hub,
    private readonly watch: Watch,
    private readonly documents: Documents,
  ) {
    this.status.id = "gpu-status";
    this.status.node.onclick = () => this.toggle();
    this.status.hide();
    this.card.notifyButton.onclick = () => {
      void Notification.requestPermission().then(() => watch.refresh());
    };
    this.card.chosen.connect((_, action) => {
      this.acting = this.act(action);
    });
    watch.changed.connect((_, reading) => this.show(reading));
    watch.ended.connect((_, ending) => void this.end(ending));
  }

  toggle(): void {
    this.card.setHidden(!this.card.isHidden);
    this.card.node.focus();
  }

  private show({ account, stale }: Reading): void {
    const { warning, place, now } = account;
    const occasion = warning?.cause ?? (place?.turn_until ? "turn" : "");
    const isNew = occasion !== this.occasion;
    // The status goes with the place, so only the card can say why it was lost.
    const lostPlace = this.hadPlace && !place && account.state === "running";
    this.occasion = occasion;
    this.hadPlace = Boolean(place);

    const summary = words.summary(account);
    this.setStatus(summary && stale ? `${summary} (out of date)` : summary, Boolean(occasion));
    this.card.display({
      heading: words.heading(account),
      explanation: words.explanation(account) + (stale ? ` ${STALE}` : ""),
      facts: words.facts(account),
      actions: account.actions,
      urgent: Boolean(occasion),
    });
    this.card.notifyButton.hidden = !canAsk();
    if ((isNew && occasion) || lostPlace) {
      this.card.say("");
      this.card.show();
    }
    if (warning && (isNew || warning.at - now < LAST_SECONDS)) {
      void this.documents.autosave();
    }
    announce(account.news);
    showNotices(account);
  }

  private setStatus(text: string, urgent: boolean): void {
    this.hasSomethingToShow = Boolean(text);
    this.status.node.textContent = text;
    this.status.toggleClass("gpu-urgent", urgent);
    this.status.setHidden(!text);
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

  private async end(ending: Ending): Promise<void> {
    const heading = "Your server has stopped";
    this.setStatus("Server stopped", true);
    this.card.display({
      heading,
      explanation: ending.message,
      facts: [],
      actions: [],
      urgent: true,
    });
    this.card.notifyButton.hidden = true;
    if (await this.acting) return;
    // In a new tab, since this one may hold changes that are not saved.
    if (await tellEnding(ending, this.documents.unsaved())) window.open(this.hub.spawnPage());
  }
}
