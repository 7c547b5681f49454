// Keeps the state of a form with `data-draft="KEY"` for the life of the tab, so that navigation doesn't reset it.

const isCheckable = ({ type }) => type === "checkbox" || type === "radio";
const listControls = (form) => [...form.querySelectorAll("input, select, textarea")];
const getControlKey = (control) =>
  JSON.stringify([control.type, control.dataset.path, control.dataset.call, isCheckable(control) ? control.value : null]);

// Store the state of every control of `form`.
export function saveDraft(form) {
  const entries = listControls(form).map((control) => [getControlKey(control), isCheckable(control) ? control.checked : control.value]);
  sessionStorage.setItem(form.dataset.draft, JSON.stringify(entries));
}

// Append a checked checkbox for `value` to the list of `form`, which has only one page of a wide table's columns.
function appendCheckbox(form, path, value) {
  const checkbox = Object.assign(document.createElement("input"), { type: "checkbox", value, checked: true });
  checkbox.dataset.path = path;
  const label = document.createElement("label");
  label.append(checkbox, ` ${value}`);
  form.querySelector(".checkboxes").append(label);
}

// Restore the controls of `form` from `saveDraft`, and expand the sections in which one has changed.
export function restoreDraft(form) {
  const controlsByKey = new Map(listControls(form).map((control) => [getControlKey(control), control]));
  for (const [key, state] of JSON.parse(sessionStorage.getItem(form.dataset.draft)) ?? []) {
    const control = controlsByKey.get(key);
    if (!control) {
      const [type, path, , value] = JSON.parse(key);
      if (type === "checkbox" && state) appendCheckbox(form, path, value);
      continue;
    }
    const property = isCheckable(control) ? "checked" : "value";
    if (control[property] !== state) control.closest("details")?.setAttribute("open", "");
    control[property] = state;
  }
}
