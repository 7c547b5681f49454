// Formats the numbers of a prediction.

// Format `value` to `digits` significant digits, keeping all its integer digits. `signDisplay` is Intl's option.
export const formatNumber = (value, signDisplay = "auto", digits = 4) =>
  value.toLocaleString("en", {
    signDisplay,
    maximumSignificantDigits: digits,
    maximumFractionDigits: 0,
    roundingPriority: "morePrecision",
  });

// Format the two `bounds` of an interval with at least `digits` digits, and enough to differ.
export function formatInterval(bounds, digits = 4) {
  const [low, high] = bounds.map((bound) => formatNumber(bound, "auto", digits));
  return low === high && bounds[0] !== bounds[1] && digits < 10 ? formatInterval(bounds, digits + 1) : `${low} to ${high}`;
}

// Format `probability` as a percentage with one decimal, or two significant digits of its distance from 0% or 100%.
export function formatProbability(probability) {
  const distance = 100 * Math.min(probability, 1 - probability);
  const decimals = distance > 0 ? Math.min(Math.max(1 - Math.floor(Math.log10(distance)), 1), 6) : 1;
  return `${(100 * probability).toFixed(decimals)}%`;
}
