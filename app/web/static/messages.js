// Displays messages, in which backticks delimit the names of fields and options.

// A quoted name is users' text, so its backticks are literal. templating.py has the same pattern.
const CODE_SPAN = /(?<!\w)'[^']*'(?!\w)|`([^`]+)`/g;

// Replace the content of `element` with `message`, converting its backtick spans to <code> elements.
export function showMessage(element, message) {
  element.replaceChildren();
  let startIndex = 0;
  for (const { 0: span, 1: code, index } of message.matchAll(CODE_SPAN)) {
    if (code === undefined) continue;
    element.append(message.slice(startIndex, index), Object.assign(document.createElement("code"), { textContent: code }));
    startIndex = index + span.length;
  }
  if (startIndex < message.length) element.append(message.slice(startIndex));
}
