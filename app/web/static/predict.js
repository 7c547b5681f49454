// Renders the response of the prediction form. explanation_scale.py describes the JSON in `data-scale`.

import { appendBarRow, renderBarTable, renderWaterfall } from "./bar_tables.js";
import { formatInterval, formatNumber, formatProbability } from "./number_formats.js";

const getElement = (id) => document.getElementById(id);
const [form, result, waterfall] = ["predict", "result", "waterfall"].map(getElement);
const output = result.querySelector("output");
const scale = JSON.parse(result.dataset.scale);
const WARNING_MESSAGES = {
  unseen_category: "has a value that training never saw",
  out_of_range: "is far outside the training range",
};

// Return what the waterfall explains: the `name` of its scale, `selectValue`, which maps an explanation's value
// to that scale, and the `outcome` row that the score is converted to.
function selectExplainedQuantity(prediction, classes, probabilities) {
  const selectScalar = (value) => value;
  if (!classes.length) return { name: scale.name, selectValue: selectScalar, outcome: ["Prediction", formatNumber(prediction)] };
  const classIndex = scale.positive_index ?? classes.indexOf(prediction);
  const label = classes[classIndex];
  const name = `${scale.name} of “${label}”`;
  const outcome = [`Probability of “${label}”`, formatProbability(probabilities[classIndex])];
  if (scale.positive_index !== null) return { name, selectValue: selectScalar, outcome };
  if (!scale.is_relative) return { name, selectValue: (values) => values[classIndex], outcome };
  // Only differences between softmax scores have a meaning: a class's score can rise while its probability falls.
  const otherProbabilities = probabilities.with(classIndex, -1);
  const secondIndex = otherProbabilities.indexOf(Math.max(...otherProbabilities));
  return {
    name: `${name} against “${classes[secondIndex]}”, the next most probable`,
    selectValue: (values) => values[classIndex] - values[secondIndex],
    outcome: ["Probabilities", [classIndex, secondIndex].map((index) => formatProbability(probabilities[index])).join(" : ")],
  };
}

// Show one row's explanation, on the scale from `selectExplainedQuantity`.
function renderExplanation({ baseline, contributions, score, path, words }, { name, selectValue, outcome }) {
  const markedNames = new Set(scale.interacting_inputs);
  const steps = Object.entries(contributions).map(([input, value]) => [markedNames.has(input) ? `${input} †` : input, selectValue(value)]);
  waterfall.caption.textContent = `Scale: ${name}`;
  const isPredictionScale = scale.is_identity && (scale.has_classes || formatNumber(score) === outcome[1]);
  renderWaterfall(waterfall, selectValue(baseline), steps, selectValue(score), isPredictionScale ? outcome[0] : "Score");
  if (!isPredictionScale) appendBarRow(waterfall, ...outcome, "total");
  const wordPairs = Object.values(words ?? {}).flatMap(Object.entries).map(([word, value]) => [word, selectValue(value)]);
  renderBarTable(getElement("words"), wordPairs, (value) => formatNumber(value, "always"));
  getElement("path").hidden = !path?.length;
  const conditions = (path ?? []).map((textContent) => Object.assign(document.createElement("li"), { textContent }));
  getElement("path").querySelector("ol").replaceChildren(...conditions);
}

form.addEventListener("response", ({ detail }) => {
  const { predictions: [prediction], classes, probabilities, intervals, explanations, warnings } = detail;
  output.textContent = classes.length ? prediction : formatNumber(prediction);
  getElement("interval").textContent = intervals?.[0] ? `9 times in 10, from ${formatInterval(intervals[0])}` : "";
  const classProbabilities = classes.map((label, index) => [label, probabilities[0][index]]);
  renderBarTable(getElement("probabilities"), classProbabilities, formatProbability, 1);
  renderExplanation(explanations[0], selectExplainedQuantity(prediction, classes, probabilities[0]));
  const displayedWarnings = warnings.filter(({ code }) => code !== "imputed"); // empty fields are already visible
  const messages = displayedWarnings.map(({ column, code }) => `${column ?? "The row"} ${WARNING_MESSAGES[code] ?? code}.`);
  getElement("prediction-warnings").textContent = messages.join(" ");
  result.classList.remove("stale");
});

form.addEventListener("invalidate", () => {
  output.textContent = "–";
  result.classList.add("stale");
});

// In a narrow viewport the result is below the form.
form.addEventListener("submit", () => result.scrollIntoView({ block: "nearest" }));
