// Shows a pending job's progress from its event stream. The server renders the cost chart, which is requested
// again once the previous image has loaded.

import { waitForServer } from "./connection.js";

const panel = document.getElementById("live");
const progressBar = panel.querySelector("progress");
const chart = panel.querySelector("img");
const events = new EventSource(`${panel.dataset.job}/events`);
const MIN_CHART_INTERVAL_MS = 500;
const RELOAD_DELAY_MS = 3000;
let nextChartAt = 0;

// Return one line with a job's stage, candidate, epoch and cost, or a waiting message if its `status` is queued.
function formatProgress({ status, progress }) {
  if (status === "queued") return "Waiting for a worker";
  const { stage, candidate, epoch, cost } = progress ?? {};
  const name = stage ?? "starting";
  return [
    name[0].toUpperCase() + name.slice(1),
    candidate,
    epoch != null && `epoch ${epoch.toLocaleString("en")}`,
    cost != null && `cost ${Number(cost.toPrecision(6))}`,
  ].filter(Boolean).join(" · ");
}

events.addEventListener("progress", ({ data }) => {
  const job = JSON.parse(data);
  const badge = document.querySelector("h1 .badge");
  badge.textContent = job.status;
  panel.querySelector("[data-stage]").textContent = formatProgress(job);
  if (job.progress?.fraction == null) progressBar.removeAttribute("value");
  else progressBar.value = job.progress.fraction;
  if (job.trace?.epoch.length > 1 && chart.complete && Date.now() > nextChartAt) {
    nextChartAt = Date.now() + MIN_CHART_INTERVAL_MS;
    const width = Math.max(280, Math.min(720, progressBar.clientWidth));
    chart.src = `${panel.dataset.job}/plots/cost?width=${width}&revision=${job.revision}`;
    chart.hidden = false;
  }
});

events.addEventListener("end", () => {
  events.close();
  location.reload();
});

// The page is reloaded only once the server responds, because a reload during an outage would lose it.
events.addEventListener("error", async () => {
  panel.querySelector("[data-stage]").textContent = "Reconnecting";
  await waitForServer();
  // EventSource reconnects after a dropped connection, but not after an error status, such as a proxy's 502.
  if (events.readyState === EventSource.CLOSED) setTimeout(() => location.reload(), RELOAD_DELAY_MS);
});
