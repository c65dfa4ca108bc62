/** The side panel: each job's state, its output as it comes, and its buttons. */

import { ReactWidget, UseSignal } from "@jupyterlab/ui-components";
import { Poll } from "@lumino/polling";
import * as React from "react";
import { askServer, type Group, type Job, type Jobs } from "./jobs";
import type { Action } from "./status";
import * as words from "./words";

const OUTPUT_MS = 1_500;
const CHARACTERS_KEPT = 100_000;
const EMPTY =
  'You have no jobs. Choose "Run in the background" on a notebook or a script, or use "gpu run" in a terminal.';

/** What the buttons do. Each returns what the user is to be told, if anything. */
export interface Controls {
  cancel(first: number, last: number): Promise<string>;
  open(pathInHome: string): Promise<string>;
  perform(action: Action): Promise<string>;
}

interface Shared {
  jobs: Jobs;
  controls: Controls;
  now: number;
  inView: boolean;
}

export class JobPanel extends ReactWidget {
  constructor(
    private readonly jobs: Jobs,
    private readonly controls: Controls,
  ) {
    super();
    this.id = "gpu-jobs";
    this.node.role = "region";
    this.node.ariaLabel = this.title.caption = "Background jobs";
  }

  protected onAfterShow(): void {
    this.jobs.inView = true;
  }

  protected onAfterHide(): void {
    this.jobs.inView = false;
  }

  render(): React.JSX.Element {
    return <UseSignal signal={this.jobs.changed}>{() => this.content()}</UseSignal>;
  }

  private content(): React.JSX.Element {
    const { jobs, controls } = this;
    const { groups = [], now = 0, has_more = false } = jobs.list ?? {};
    const shared = { jobs, controls, now, inView: this.isVisible };
    return (
      <>
        <h2>Background jobs</h2>
        <p role="status">{jobs.stale ? "This may be out of date. Your jobs go on." : ""}</p>
        {!groups.length && <p>{EMPTY}</p>}
        <ul>
          {groups.map((group) =>
            group.jobs[0]?.index === null ? (
              <JobRow key={group.id} job={group.jobs[0]} {...shared} />
            ) : (
              <ArrayRow key={group.id} group={group} {...shared} />
            ),
          )}
        </ul>
        {has_more && (
          <button type="button" onClick={() => jobs.showMore()}>
            Show more jobs
          </button>
        )}
      </>
    );
  }
}

type Button = [label: string, press: () => Promise<string>];

function ArrayRow({ group, ...shared }: { group: Group } & Shared) {
  const { id, last_id, counts, jobs } = group;
  const state = counts.running
    ? "running"
    : counts.waiting
      ? "waiting"
      : counts.failed
        ? "failed"
        : counts.cancelled
          ? "cancelled"
          : "succeeded";
  const buttons: Button[] = [];
  // Its jobs wait for the same, so the first that waits speaks for all.
  const next = jobs.find((job) => job.state === "waiting");
  for (const action of next?.actions ?? [])
    buttons.push([action.label, () => shared.controls.perform(action)]);
  if (counts.waiting || counts.running)
    buttons.push(["Cancel all", () => shared.controls.cancel(id, last_id)]);
  return (
    <Row
      title={group.name}
      ids={`${id}–${last_id}`}
      state={state}
      message={counts.running ? "" : (next?.message ?? "")}
      facts={words.jobCounts(group)}
      buttons={buttons}
    >
      <ul>
        {jobs.map((job) => (
          <JobRow key={job.id} job={{ ...job, actions: [] }} {...shared} />
        ))}
      </ul>
    </Row>
  );
}

function JobRow({ job, jobs, controls, now, inView }: { job: Job } & Shared) {
  const { id, log, output, state } = job;
  const buttons = job.actions.map(
    (action): Button => [action.label, () => controls.perform(action)],
  );
  const hasRun =
    Boolean(job.started) || job.attempt > 1 || state === "succeeded" || state === "failed";
  if (output && hasRun) buttons.push(["Open notebook", () => controls.open(output)]);
  if (hasRun) buttons.push(["Open log", () => controls.open(log)]);
  if (!job.ended) buttons.push(["Cancel", () => controls.cancel(id, id)]);
  return (
    <Row
      title={job.index === null ? job.name : `Index ${job.index}`}
      ids={String(id)}
      state={state}
      message={job.message}
      facts={words.jobFacts(job, now)}
      buttons={buttons}
    >
      <Output job={job} kept={jobs.kept} live={inView && !jobs.stale} />
    </Row>
  );
}

/** Its `children` exist only while it is open. */
function Row(props: {
  title: string;
  ids: string;
  state: string;
  message: string;
  facts: string;
  buttons: Button[];
  children: React.ReactNode;
}) {
  const [isOpen, setOpen] = React.useState(false);
  const [note, setNote] = React.useState("");
  const toggle = React.useRef<HTMLButtonElement>(null);
  const buttons = React.useRef<HTMLDivElement>(null);
  // A button goes once it no longer applies, and must not take the keyboard's place with it.
  const hadFocus = buttons.current?.contains(document.activeElement);
  React.useLayoutEffect(() => {
    if (hadFocus && document.activeElement === document.body)
      toggle.current?.focus({ preventScroll: true });
  });
  return (
    <li className="gpu-job" data-state={props.state} aria-label={`${props.title}, ${props.ids}`}>
      <button
        ref={toggle}
        type="button"
        className="gpu-job-title"
        aria-expanded={isOpen}
        onClick={() => setOpen(!isOpen)}
      >
        <b title={props.title}>{props.title}</b>
        <small>
          {props.ids} · {props.state}
        </small>
      </button>
      <p>{props.message}</p>
      <p className="gpu-job-facts">{props.facts}</p>
      <div ref={buttons} className="gpu-job-buttons">
        {props.buttons.map(([label, press]) => (
          <button key={label} type="button" onClick={() => void press().then(setNote)}>
            {label}
          </button>
        ))}
      </div>
      <p role="status">{note}</p>
      {isOpen && props.children}
    </li>
  );
}

/** The end of a job's log. It stands still while the user has scrolled up, or selected some. */
function Output({ job, kept, live }: { job: Job; kept: Set<number>; live: boolean }) {
  const { id, log, ended } = job;
  const node = React.useRef<HTMLPreElement>(null);
  const read = React.useRef({ text: "", offset: 0 });

  React.useEffect(() => {
    kept.add(id);
    return () => void kept.delete(id);
  }, [id, kept]);

  React.useEffect(() => {
    const pre = node.current;
    if (!(live && pre)) return;
    const isBeingRead = () =>
      pre.scrollHeight - pre.scrollTop - pre.clientHeight > 8 ||
      (getSelection()?.type === "Range" && getSelection()?.containsNode(pre, true));
    const poll: Poll = new Poll({
      // A job that was cancelled may write for a little longer.
      frequency: { interval: ended ? 4 * OUTPUT_MS : OUTPUT_MS, backoff: true },
      factory: async () => {
        if (isBeingRead()) return;
        const before = read.current;
        const { text, offset, follows } = await askServer("tail", {
          path: log,
          offset: before.offset,
        });
        if (poll.isDisposed || isBeingRead() || (follows && !text)) return;
        read.current = {
          text: ((follows ? before.text : "…") + text).slice(-CHARACTERS_KEPT),
          offset,
        };
        pre.textContent = words.plain(read.current.text);
        pre.scrollTop = pre.scrollHeight;
      },
    });
    return () => poll.dispose();
  }, [log, live, ended]);

  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard can then scroll it
    <pre ref={node} role="log" aria-live="off" aria-label={`Output of job ${id}`} tabIndex={0} />
  );
}
