/**
 * The details and the buttons. It opens by itself for a warning, and so never takes the focus: the
 * user may be typing, and their next Enter must not press a button.
 */

import { Signal } from "@lumino/signaling";
import { Widget } from "@lumino/widgets";
import type { Action } from "./account";

const GIVES_UP = new Set(["give-back", "leave"]);

export interface Content {
  heading: string;
  explanation: string;
  facts: [string, string][];
  actions: Action[];
  urgent: boolean;
}

export class Card extends Widget {
  readonly chosen = new Signal<this, Action>(this);
  /** Shown while the browser has yet to ask about notifications. */
  readonly notifyButton = button("Notify me in this browser", "gpu-card-link");

  private readonly heading = document.createElement("h2");
  private readonly explanation = document.createElement("p");
  private readonly facts = document.createElement("dl");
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
    const close = button("×", "gpu-card-close");
    close.ariaLabel = "Close";
    close.onclick = () => this.hide();
    this.node.onkeydown = ({ key }) => {
      if (key === "Escape") this.hide();
    };
    this.node.tabIndex = -1;
    const { heading, explanation, facts, note, buttons, notifyButton } = this;
    this.node.append(close, heading, explanation, facts, note, buttons, notifyButton);
    this.hide();
  }

  display({ heading, explanation, facts, actions, urgent }: Content): void {
    this.toggleClass("gpu-urgent", urgent);
    this.heading.textContent = heading;
    // A screen reader reads an alert again whenever it is written.
    if (this.explanation.textContent !== explanation) this.explanation.textContent = explanation;
    this.facts.replaceChildren(
      ...facts.flatMap(([term, value]) => [element("dt", term), element("dd", value)]),
    );
    // New buttons would lose the focus, and a click that is half made.
    if (this.offered !== JSON.stringify(actions)) {
      this.offered = JSON.stringify(actions);
      this.buttons.replaceChildren(...actions.map((action) => this.buttonFor(action)));
    }
  }

  /** Say how an action or a save went. */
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

function element<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, textContent: string) {
  return Object.assign(document.createElement(tag), { textContent });
}

function button(label: string, className: string): HTMLButtonElement {
  return Object.assign(element("button", label), { className });
}
