/** "Run in the background": the hub's form for a job, its verdict, and the submission. */

import { Dialog } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import { ReactWidget, UseSignal } from "@jupyterlab/ui-components";
import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import * as React from "react";
import type { Documents } from "./documents";
import { type Hub, HubError, reason } from "./hub";
import { askServer, type Field, type JobForm, type Options } from "./jobs";
import * as words from "./words";

const REFRESH_MS = 4_000;
const RUN = 1; // the index of that button
const NO_CELL =
  'No cell is tagged "parameters", so these are set before the first cell, and the notebook\'s own values replace them.';

/** It stays open until the hub has taken the job, so that a refusal loses nothing that was typed. */
export class RunDialog extends Dialog<unknown> {
  private readonly form: Form;

  constructor(path: string, hub: Hub, documents: Documents) {
    const form = new Form(path, hub, documents);
    super({
      title: `Run ${PathExt.basename(path)} in the background`,
      body: form,
      buttons: [Dialog.cancelButton(), Dialog.okButton({ label: "Run" })],
      hasClose: false,
    });
    this.form = form;
    form.onOffer = () => this.resolve(RUN);
  }

  resolve(index = RUN): void {
    if (this.form.isSubmitting) return;
    if (index !== RUN) super.resolve(index);
    else void this.form.submit().then((taken) => taken && super.resolve(RUN));
  }

  handleEvent(event: Event): void {
    const key = event.type === "keydown" && (event as KeyboardEvent).key;
    // Earlier versions of JupyterLab take any Enter for a press of the default button.
    if (key === "Enter" && (event.target as Element).matches("textarea, .gpu-run button")) return;
    if (key === "Escape") this.resolve(0);
    super.handleEvent(event);
  }
}

class Form extends ReactWidget {
  isSubmitting = false;
  onOffer = () => {};

  private readonly changed = new Signal<this, void>(this);
  private readonly isNotebook: boolean;
  private readonly poll = new Poll({
    factory: () => this.read(),
    frequency: { interval: REFRESH_MS, backoff: false },
  });
  private form: JobForm | null = null;
  private options: Options = {};
  private switches: Record<string, boolean> = {};
  private typed = "";
  /** The notebook's own parameters, or null if it has no cell for them. */
  private defaults: string | null = "";
  /** Why there is no verdict on these options, and why the last press of Run failed. */
  private noVerdict = "";
  private failure = "";
  private saving: Promise<string[]> = Promise.resolve([]);

  constructor(
    private readonly path: string,
    private readonly hub: Hub,
    private readonly documents: Documents,
  ) {
    super();
    this.isNotebook = path.endsWith(".ipynb");
    this.addClass("gpu-run");
    this.disposed.connect(() => this.poll.dispose());
    // Not before the dialog is made, because a save cancels new dialogs that name its document.
    setTimeout(() => void this.save());
  }

  /** Return whether the hub has taken the job. */
  async submit(): Promise<boolean> {
    [this.isSubmitting, this.failure] = [true, ""];
    this.changed.emit();
    try {
      // A kernel that starts changes its notebook, even just after a save.
      if ((await this.saving).length && (await this.documents.saveEverywhere(this.path)).length) {
        throw new Error(
          `${this.path} could not be saved. Cancel, save it yourself, and try again.`,
        );
      }
      const offered = this.form?.switches.map(({ name }) => [name, this.switches[name]]) ?? [];
      const fields = { ...this.options, ...Object.fromEntries(offered) };
      const { body } = await askServer("request", {
        document: this.path,
        typed: this.typed,
        fields,
      });
      await this.hub.submit(body).catch((error) => {
        const unsure = "The hub did not answer. Look at your jobs before you run it again.";
        throw new Error(error instanceof HubError && error.isOwn ? error.message : unsure);
      });
      return true;
    } catch (error) {
      this.failure = (error as Error).message;
      return false;
    } finally {
      this.isSubmitting = false;
      this.changed.emit();
    }
  }

  private async save(): Promise<void> {
    this.saving = this.documents.saveEverywhere(this.path);
    await this.saving;
    if (!this.isNotebook) return;
    const found = await askServer("parameters", { document: this.path }).catch(() => null);
    this.defaults = found ? found.source : "";
    this.changed.emit();
  }

  private async read(): Promise<void> {
    const { options, switches } = this;
    const answer = await this.hub.jobForm(options, Boolean(switches.spare)).catch(reason);
    if (options !== this.options || switches !== this.switches) return;
    if (typeof answer === "string") {
      this.noVerdict = answer;
    } else {
      [this.form, this.noVerdict] = [answer, ""];
      this.options = Object.fromEntries(answer.fields.map(({ name, value }) => [name, value]));
    }
    this.changed.emit();
  }

  private choose(changes: Options, switches = this.switches): void {
    this.options = { ...this.options };
    for (const { name, of_profile } of this.form?.fields ?? []) {
      if (of_profile && "profile" in changes) delete this.options[name];
    }
    Object.assign(this.options, changes);
    [this.switches, this.failure] = [switches, ""];
    this.changed.emit();
    void this.poll.refresh();
  }

  render(): React.JSX.Element {
    return <UseSignal signal={this.changed}>{() => this.content()}</UseSignal>;
  }

  private content(): React.JSX.Element {
    const { form, noVerdict, isNotebook, defaults } = this;
    const typedHelp = isNotebook
      ? defaults === null && this.typed.trim()
        ? NO_CELL
        : "One on each line, such as: lr = 0.01"
      : "As in a shell, such as: --epochs 20";
    const typing = {
      defaultValue: "",
      spellCheck: false,
      onChange: ({ target }: { target: { value: string } }) => {
        this.typed = target.value;
        this.changed.emit();
      },
    };
    return (
      <>
        <div className="gpu-run-fields">
          <Labelled label={isNotebook ? "Parameters" : "Arguments"} help={typedHelp}>
            {(ids) =>
              isNotebook ? (
                <textarea {...ids} {...typing} rows={3} placeholder={defaults ?? ""} />
              ) : (
                <input {...ids} {...typing} />
              )
            }
          </Labelled>
          {form?.fields.map((field) => (
            <Input
              key={field.name}
              field={field}
              value={this.options[field.name]}
              onChange={(value) => this.choose({ [field.name]: value })}
            />
          ))}
          {form?.switches.map(({ name, label, help }) => (
            <Tick
              key={name}
              label={label}
              detail={help}
              checked={Boolean(this.switches[name])}
              onChange={(on) => this.choose({}, { ...this.switches, [name]: on })}
            />
          ))}
        </div>
        {form?.team && <small>{form.team}</small>}
        {form?.budgets.map((budget) => (
          <small key={budget}>{budget}</small>
        ))}
        <div role="status" className="gpu-run-verdict" data-tone={this.tone()}>
          {this.isSubmitting
            ? "Submitting…"
            : noVerdict || (form ? words.verdict(form) : "Asking the hub…")}
          {(noVerdict || this.isSubmitting ? [] : (form?.offers ?? [])).map(
            ({ label, options }) => (
              <button
                key={label}
                type="button"
                className="jp-mod-styled jp-mod-accept"
                onClick={() => {
                  this.choose(options);
                  this.onOffer();
                }}
              >
                {label}
              </button>
            ),
          )}
        </div>
        <div role="alert" className="gpu-run-verdict" data-tone="refused">
          {this.failure}
        </div>
      </>
    );
  }

  private tone(): string {
    if (this.noVerdict || this.form?.refused) return "refused";
    return this.form?.outcome === "starts-now" ? "starts" : "waits";
  }
}

interface Ids {
  id: string;
  "aria-describedby": string;
}

function Labelled(props: { label: string; help: string; children(ids: Ids): React.ReactNode }) {
  const id = React.useId();
  return (
    <>
      <label htmlFor={id}>{props.label}</label>
      <div>
        {props.children({ id, "aria-describedby": `${id}-help` })}
        <small id={`${id}-help`}>{props.help}</small>
      </div>
    </>
  );
}

function Input(props: { field: Field; value: unknown; onChange(value: unknown): void }) {
  const { field, value, onChange } = props;
  const { label, help, choices } = field;
  const id = React.useId();
  if (choices && Array.isArray(field.value)) {
    const ticked: unknown[] = [value ?? []].flat();
    return (
      <>
        <span id={id}>{label}</span>
        <fieldset aria-labelledby={id}>
          {choices.map((choice) => (
            <Tick
              key={String(choice.value)}
              {...choice}
              checked={ticked.includes(choice.value)}
              onChange={(on) =>
                onChange(on ? [...ticked, choice.value] : ticked.filter((v) => v !== choice.value))
              }
            />
          ))}
          <small>{help}</small>
        </fieldset>
      </>
    );
  }
  return (
    <Labelled label={label} help={help}>
      {(ids) =>
        choices ? (
          <select
            {...ids}
            value={String(value)}
            onChange={({ target }) => onChange(choices[target.selectedIndex]?.value)}
          >
            {choices.map((choice) => (
              <option key={String(choice.value)} value={String(choice.value)}>
                {choice.label}
              </option>
            ))}
          </select>
        ) : (
          <input {...ids} value={String(value ?? "")} onChange={(e) => onChange(e.target.value)} />
        )
      }
    </Labelled>
  );
}

function Tick(props: {
  label: string;
  detail: string;
  checked: boolean;
  onChange(on: boolean): void;
}) {
  return (
    <label className="gpu-run-tick">
      <input
        type="checkbox"
        checked={props.checked}
        onChange={(e) => props.onChange(e.target.checked)}
      />
      <span>
        {props.label} <small>{props.detail}</small>
      </span>
    </label>
  );
}
