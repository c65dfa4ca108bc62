/**
 * The details and the buttons. It opens by itself for a warning, and so never takes the focus: the
 * user may be typing, and their next Enter must not press a button.
 */

import { Signal } from "@lumino/signaling";
import { Widget } from "@lumino/widgets";
import type { Action } from "./status";

const GIVES_UP = new Set(["give-back", "leave"]);

export interface Content {
  heading: string;
  explanation: string;
  facts: [string, string][];
  budgets: string[];
  actions: Action[];
  urgent: boolean;
}

export class Card extends Widget {
  readonly chosen = new Signal<this, Action>(this);
  /** Shown while the browser has yet to ask about notifications. */
  readonly notifyButton = button("Notify me in this browser", "gpu-card-link");
  /** Shown once the server has stopped. */
  readonly startButton = button("Start again", "jp-mod-styled jp-mod-accept");
  readonly runsButton = button("See when and why", "gpu-card-link");

  private readonly closeButton = button("×", "gpu-card-close");
  private readonly heading = document.createElement("h2");
  private readonly explanation = document.createElement("p");
  private readonly unsaved = document.createElement("p");
  private readonly facts = document.createElement("dl");
  private readonly budgets = document.createElement("div");
  private readonly note = document.createElement("p");
  private readonly buttons = document.createElement("fieldset");
  private offered = "";

  constructor() {
    super({ node: document.createElement("section") });
    this.addClass("gpu-card");
    this.addClass("jp-ThemedContainer");
    this.node.ariaLabel = "GPU";
    this.explanation.role = "alert";
    this.note.role = "status";
    this.unsaved.role = "alert";
    this.unsaved.className = "gpu-card-unsaved";
    this.startButton.hidden = this.runsButton.hidden = true;
    this.closeButton.ariaLabel = "Close";
    this.closeButton.onclick = () => this.dismiss();
    this.node.onkeydown = ({ key }) => {
      if (key === "Escape") this.dismiss();
    };
    this.node.tabIndex = -1;
    this.node.append(this.closeButton, this.heading, this.explanation, this.unsaved, this.facts);
    this.node.append(this.budgets, this.note, this.buttons, this.startButton, this.notifyButton);
    this.startButton.after(this.runsButton);
    this.hide();
  }

  display({ heading, explanation, facts, budgets, actions, urgent }: Content): void {
    this.toggleClass("gpu-urgent", urgent);
    this.heading.textContent = heading;
    setAlert(this.explanation, explanation);
    this.facts.replaceChildren(
      ...facts.flatMap(([term, value]) => [element("dt", term), element("dd", value)]),
    );
    this.budgets.replaceChildren(...budgets.map((budget) => element("p", budget)));
    // New buttons would lose the focus, and a click that is half made.
    if (this.offered !== JSON.stringify(actions)) {
      this.offered = JSON.stringify(actions);
      this.buttons.replaceChildren(...actions.map((action) => this.buttonFor(action)));
    }
  }

  /** The card stays open for as long as there is any such sentence. */
  showUnsaved(sentences: string[]): void {
    setAlert(this.unsaved, sentences.join("\n"));
    this.closeButton.hidden = sentences.length > 0;
    if (sentences.length) this.show();
  }

  dismiss(): void {
    if (!this.closeButton.hidden) this.hide();
  }

  /** Say how an action went. */
  say(note: string): void {
    this.note.textContent = note;
  }

  set busy(busy: boolean) {
    this.buttons.disabled = busy;
  }

  protected onAfterHide(): void {
    this.say("");
  }

  private buttonFor(action: Action): HTMLButtonElement {
    const look = GIVES_UP.has(action.name) ? "jp-mod-reject" : "jp-mod-accept";
    const node = button(action.label, `jp-mod-styled ${look}`);
    node.onclick = () => this.chosen.emit(action);
    return node;
  }
}

/** A screen reader reads an alert again whenever it is written. */
function setAlert(node: HTMLElement, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}

function element<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, textContent: string) {
  return Object.assign(document.createElement(tag), { textContent });
}

function button(label: string, className: string): HTMLButtonElement {
  // A click leaves the focus in the editor, or the next space would press the button again.
  const onmousedown = (event: MouseEvent) => event.preventDefault();
  return Object.assign(element("button", label), { className, onmousedown });
}
