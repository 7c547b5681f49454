// Submits forms to the JSON API. requests.js documents the attributes that describe a request. A form also has:
//
//   data-redirect="/jobs/{id}"  the page to open on success (default: reload). A GET saves its response instead
//   data-confirm="..."          a question to confirm first
//   data-error-prefix="..."     a sentence to show before an error
//   data-live                   it has no side effects, so it is also submitted on load and after each change
//
// A form dispatches "invalidate" when its last response no longer matches its controls, and "response" on success.

import { parseJson, root, sendRequest } from "./connection.js";
import { restoreDraft, saveDraft } from "./drafts.js";
import { showMessage } from "./messages.js";
import { buildRequest, formatCurlCommand } from "./requests.js";

const forms = document.querySelectorAll("form[data-call]");
const latestSubmissionByForm = new WeakMap();

const formatError = (error) => (error instanceof SyntaxError ? `Invalid JSON: ${error.message}.` : error.message);

// Show `error` in the alert of `form`. If the cookie's key was refused, link to the sign-in page.
function showError(form, error) {
  const alert = form.querySelector("[role=alert]");
  const isSignedOut = error.status === 401 && !form.querySelector("[type=password]");
  const message = isSignedOut ? "The browser has no valid key. " : formatError(error);
  showMessage(alert, [form.dataset.errorPrefix, message].filter(Boolean).join(" "));
  if (isSignedOut) {
    const query = new URLSearchParams({ next: location.pathname.slice(root.length) + location.search });
    alert.append(Object.assign(document.createElement("a"), { href: `${root}/sign-in?${query}`, textContent: "Sign in" }));
  }
}

// Save the response of the XMLHttpRequest `request` under the file name in its Content-Disposition.
function saveDownload(request) {
  const [, download] = request.getResponseHeader("Content-Disposition").match(/filename="(.*)"/);
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(request.response), download }).click();
}

// Discard the last response to `form`, and any that is pending.
function invalidateResponse(form) {
  latestSubmissionByForm.delete(form);
  form.ariaBusy = "false";
  form.dispatchEvent(new Event("invalidate"));
}

// Send the request of `form`, and then navigate, save a download or show an error.
async function submitForm(form) {
  const { confirm: confirmMessage, redirect, live } = form.dataset;
  if (live !== undefined) invalidateResponse(form);
  if (form.ariaBusy === "true" || (confirmMessage && !confirm(confirmMessage))) return;
  const progressBar = form.querySelector("progress");
  const submission = Symbol();
  const isSuperseded = () => latestSubmissionByForm.get(form) !== submission;
  latestSubmissionByForm.set(form, submission);
  form.querySelector("[role=alert]").replaceChildren();
  form.ariaBusy = "true";
  try {
    const request = buildRequest(form);
    const completedRequest = await sendRequest(request, progressBar);
    if (request.method === "GET") saveDownload(completedRequest);
    else {
      const response = await parseJson(completedRequest.response);
      if (isSuperseded()) return;
      form.dispatchEvent(new CustomEvent("response", { detail: response }));
      if (live === undefined) {
        if (redirect) location.assign(root + redirect.replace("{id}", response?.id));
        else location.reload();
        return; // the form stays busy until the next page replaces it, so that it can't be submitted again
      }
    }
  } catch (error) {
    if (isSuperseded()) return;
    showError(form, error);
  }
  resetBusyState(form);
}

// Clear the busy flag of `form`, which blocks submission, and hide its progress bar.
function resetBusyState(form) {
  form.ariaBusy = "false";
  form.querySelector("progress")?.setAttribute("hidden", "");
}

// Show the curl command of `form`, or the reason that it has none.
function showCurlCommand(form) {
  const codeElement = form.querySelector(".curl code");
  try {
    if (codeElement) codeElement.textContent = formatCurlCommand(buildRequest(form));
  } catch (error) {
    showMessage(codeElement, formatError(error));
  }
}

// Submit `form` when a file is chosen in, or dropped on, `fileInput`.
function initializeFileInput(form, fileInput) {
  const dropZone = fileInput.closest(".drop");
  const label = dropZone.querySelector("strong");
  const prompt = label.textContent;
  fileInput.addEventListener("dragenter", () => dropZone.classList.add("over"));
  for (const type of ["dragleave", "drop"]) fileInput.addEventListener(type, () => dropZone.classList.remove("over"));
  fileInput.addEventListener("click", () => {
    fileInput.value = ""; // otherwise, choosing a corrected file of the same name is not a change
    label.textContent = prompt;
  });
  fileInput.addEventListener("change", () => {
    if (!fileInput.files.length) return;
    label.textContent = fileInput.files[0].name;
    submitForm(form);
  });
  form.querySelector("[data-sample]")?.addEventListener("click", async () => {
    try {
      const { response } = await sendRequest({ method: "GET", url: `${root}/rentals.csv` });
      const sample = new DataTransfer();
      sample.items.add(new File([response], "rentals.csv"));
      fileInput.files = sample.files;
      fileInput.dispatchEvent(new Event("change"));
    } catch (error) {
      showError(form, error);
    }
  });
}

// Submit `form` on load and after each change, and invalidate its response as soon as a control is edited.
function initializeLiveForm(form) {
  form.addEventListener("input", () => invalidateResponse(form));
  form.addEventListener("change", () => form.checkValidity() && submitForm(form));
  // The reset event precedes the reset itself.
  form.addEventListener("reset", () => setTimeout(() => ["input", "change"].forEach((type) => form.dispatchEvent(new Event(type)))));
  addEventListener("DOMContentLoaded", () => submitForm(form)); // after the other modules have added their listeners
}

for (const form of forms) {
  // A browser restores controls after Back without an event, so they would differ from the displayed response.
  if (!form.querySelector("[type=password]")) form.autocomplete = "off";
  if (form.dataset.draft) {
    restoreDraft(form);
    form.addEventListener("input", () => saveDraft(form));
  }
  showCurlCommand(form);
  form.addEventListener("input", () => showCurlCommand(form));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submitForm(form);
  });
  // A quick response may arrive between the two clicks of a double click.
  form.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.preventDefault());
  if ("live" in form.dataset) initializeLiveForm(form);
  const fileInput = form.querySelector("[type=file]");
  if (fileInput) initializeFileInput(form, fileInput);
}

// The back-forward cache restores a page with the busy state that it had when it navigated.
addEventListener("pageshow", ({ persisted }) => persisted && forms.forEach(resetBusyState));
document.getElementById("sign-out")?.addEventListener("response", () => sessionStorage.clear());
