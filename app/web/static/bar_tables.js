// Renders tables whose rows have a name, a horizontal bar and a value.

import { formatNumber } from "./number_formats.js";

const MAX_ROWS = 8;
const MIN_RELATIVE_MAGNITUDE = 1e-3;

// Append a row to `table`. Its bar spans the fractions `start` to `end` of the track; without them it has none.
export function appendBarRow(table, name, valueText, className, start, end) {
  const row = Object.assign(table.tBodies[0].insertRow(), { className });
  row.insertCell().textContent = name;
  const track = Object.assign(row.insertCell(), { className: "track" });
  Object.assign(row.insertCell(), { className: "number", textContent: valueText });
  if (start === undefined) return;
  const bar = track.appendChild(Object.assign(document.createElement("span"), { className: "bar" }));
  Object.assign(bar.style, { marginLeft: `${100 * Math.min(start, end)}%`, width: `${100 * Math.abs(end - start)}%` });
}

// Return up to `MAX_ROWS` of the [name, value] `pairs`, by decreasing magnitude, without the negligible ones.
function selectLargestPairs(pairs) {
  const rankedPairs = pairs.toSorted((first, second) => Math.abs(second[1]) - Math.abs(first[1]));
  return rankedPairs.filter(([, value]) => Math.abs(value) > Math.abs(rankedPairs[0][1]) * MIN_RELATIVE_MAGNITUDE).slice(0, MAX_ROWS);
}

// Show the largest [name, value] `pairs` in `table`. `fullScale` is the value of a full-width bar (default: the
// largest magnitude).
export function renderBarTable(table, pairs, formatValue, fullScale) {
  const largestPairs = selectLargestPairs(pairs);
  table.hidden = !largestPairs.length;
  table.tBodies[0].replaceChildren();
  for (const [name, value] of largestPairs) {
    const fraction = Math.abs(value / (fullScale ?? largestPairs[0][1]));
    appendBarRow(table, name, formatValue(value), value < 0 ? "negative" : "", 0, fraction);
  }
}

// Show in `table` the steps from `baseline` to `score`: the largest [name, value] `contributions`, and then the
// sum of the others. Each bar starts where the previous one ends.
export function renderWaterfall(table, baseline, contributions, score, scoreLabel) {
  const steps = selectLargestPairs(contributions);
  const omittedPairs = contributions.filter((pair) => pair[1] !== 0 && !steps.includes(pair));
  const omittedSum = omittedPairs.reduce((sum, [, value]) => sum + value, 0);
  if (omittedPairs.length) steps.push(omittedPairs.length > 1 ? [`${omittedPairs.length} other inputs`, omittedSum] : omittedPairs[0]);
  const totals = [baseline];
  for (const [, value] of steps) totals.push(totals.at(-1) + value);
  const [minTotal, maxTotal] = [Math.min(...totals), Math.max(...totals)];
  const positions = totals.map((total) => (maxTotal > minTotal ? (total - minTotal) / (maxTotal - minTotal) : 0.5));
  table.tBodies[0].replaceChildren();
  appendBarRow(table, "Baseline", formatNumber(baseline), "total", positions[0], positions[0]);
  for (const [index, [name, value]] of steps.entries()) {
    appendBarRow(table, name, formatNumber(value, "always"), value < 0 ? "negative" : "", positions[index], positions[index + 1]);
  }
  appendBarRow(table, scoreLabel, formatNumber(score), "total", positions.at(-1), positions.at(-1));
}
