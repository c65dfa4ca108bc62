const REFRESH_MS = 5000;
const main = document.getElementById("gpus");

async function refresh() {
  const response = await fetch(location.href).catch(() => null);
  const page = response?.ok && new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page?.getElementById?.("gpus");
  // Replacing a focused button would lose a keyboard user's place.
  if (fresh && !main.contains(document.activeElement)) main.replaceChildren(...fresh.childNodes);
}

main.addEventListener("click", async ({ target }) => {
  const { user, server } = target.dataset;
  if (user === undefined || !confirm(`Stop ${user}'s server ${server}`.trim() + "?")) return;
  target.disabled = true;
  const path = server ? `servers/${encodeURIComponent(server)}` : "server";
  const response = await fetch(
    `${window.jhdata.base_url}api/users/${encodeURIComponent(user)}/${path}`,
    { method: "DELETE", headers: { "X-XSRFToken": window.jhdata.xsrf_token } },
  );
  if (!response.ok) alert(`It could not be stopped: ${(await response.json()).message}`);
  target.blur();
  refresh();
});

setInterval(() => document.hidden || refresh(), REFRESH_MS);
