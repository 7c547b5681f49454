// Sends requests to the server, and shows a banner while it doesn't respond.

export const { root } = document.documentElement.dataset;
const banner = document.getElementById("outage");
const POLL_INTERVAL_MS = 2000;
let pendingHealthCheck = null;

// Poll /healthz until it succeeds, showing the banner after a failure.
async function pollHealth() {
  while (!(await fetch(`${root}/healthz`, { cache: "no-store" }).catch(() => null))?.ok) {
    banner.hidden = false;
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
  banner.hidden = true;
  pendingHealthCheck = null;
}

// Return a promise that resolves once the server responds. Concurrent callers share one poll.
export const waitForServer = () => (pendingHealthCheck ??= pollHealth());

// Return the parsed JSON in `blob`, or null if it has none, as in a proxy's error page.
export async function parseJson(blob) {
  try {
    return JSON.parse(await blob.text());
  } catch {
    return null;
  }
}

// Send a request from `buildRequest`, and return the XMLHttpRequest, whose response is a Blob. Throw an Error
// with `status` unless it succeeds. Unlike fetch, XMLHttpRequest can report an upload's progress to `progressBar`.
export async function sendRequest({ method, url, json, file, key }, progressBar) {
  const request = new XMLHttpRequest();
  request.open(method, url);
  request.responseType = "blob";
  if (json) request.setRequestHeader("Content-Type", "application/json");
  if (key) request.setRequestHeader("Authorization", `Bearer ${encodeURIComponent(key)}`);
  if (progressBar) {
    progressBar.hidden = false;
    request.upload.onprogress = ({ loaded, total }) => (progressBar.value = loaded / total);
    request.upload.onload = () => progressBar.removeAttribute("value");
  }
  await new Promise((resolve) => {
    request.onloadend = resolve;
    request.send(file ?? json);
  });
  const { status, response } = request;
  if (status >= 200 && status < 300) return request;
  const detail = (await parseJson(response))?.detail;
  const isOutage = !detail && (status === 0 || status >= 502);
  if (isOutage) waitForServer();
  const defaultMessage = isOutage ? "No response from the server. Check that it is running." : `The server returned status ${status}.`;
  throw Object.assign(new Error(detail ?? defaultMessage), { status });
}

// A chart that fails to load may be the first sign of an outage. The event doesn't bubble, so it is captured.
document.addEventListener("error", waitForServer, true);
