// Keeping part of a page up to date without a reload.

const REFRESH_MS = 5000;
const REFRESH_PATIENCE_MS = 20000;

// Changes only what differs. So focus, scrolling, selected text and what was typed all stay.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open") continue; // it is the reader who opens a <details>
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
  // A row is matched by its id, so a button never comes to stand for somebody else's work.
  const kind = (node) => node.id || node.nodeName;
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(kind(node))) spare.set(kind(node), []);
    spare.get(kind(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(kind(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

// Fetches the page again and again, and updates the elements that have `data-live`. `prepare` is
// given each copy first, and `tell` whether the hub answered. Returns a function that asks at once.
function keepLive(prepare, tell) {
  let timer;
  let latest = 0;
  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    const text = await fetch(location.href, { signal: AbortSignal.timeout(REFRESH_PATIENCE_MS) })
      .then((response) => (response.ok ? response.text() : ""))
      .catch(() => "");
    if (turn !== latest) return;
    timer = setTimeout(whenVisible, REFRESH_MS);
    const page = new DOMParser().parseFromString(text, "text/html");
    const parts = page.querySelectorAll("[data-live]");
    tell(parts.length > 0);
    if (!parts.length) return;
    prepare(page);
    const focused = document.activeElement;
    for (const fresh of parts) {
      const old = document.getElementById(fresh.id);
      if (old) morph(old, fresh);
    }
    // A row that has changed places loses the focus as it moves.
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  }
  const whenVisible = () => document.hidden || refresh();
  document.addEventListener("visibilitychange", whenVisible);
  prepare(document);
  timer = setTimeout(whenVisible, REFRESH_MS);
  return refresh;
}
