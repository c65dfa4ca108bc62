// On the progress page: a notification when the wait is over.

const notify = notifyButton();
document.getElementById("progress-message")?.after(notify);
follow(USER, SERVER, (account) => notify.offer(account?.state === "waiting"));
// This page is left as soon as the server is ready, so that event brings the news with it.
document.addEventListener("gpu-spawner-news", ({ detail }) => announce(detail));
