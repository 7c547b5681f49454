// Builds a form's API request, and the equivalent curl command.
//
//   form     data-call="POST /jobs/train"    data-body='{...}'
//   control  data-path='["rows", 0, "temp"]' sets that path of the body; a checkbox appends to the list there
//            data-merge                      merges its JSON into the body
//            data-query="sheet"              adds that query parameter, unless it is a field left empty
//   file     data-name-suffix=""             names the dataset after the file, plus that suffix
//
// Column names are never used as a control's `name`, because a column "dataset" would shadow `form.dataset`.

const { root, authenticated } = document.documentElement.dataset;
const apiUrl = `${location.origin}${root}/api/v1`;
const MAX_NAME_LENGTH = 100;
const FILE_EXTENSIONS = /(\.[a-z][a-z0-9]{1,6})?(\.(gz|bz2|xz|zst|zip))?$/i;

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

// Set the item of `body` at the list of keys `path` to `value`.
function setAtPath(body, path, value) {
  const container = path.slice(0, -1).reduce((node, key) => node[key], body);
  // An assignment would drop a column named "__proto__".
  Object.defineProperty(container, path.at(-1), { value, enumerable: true, configurable: true, writable: true });
}

// Merge `jsonValue` into `formValue`: objects by key, and lists as a union. Throw if they conflict at `path`.
function mergeValues(formValue, jsonValue, path = []) {
  if (Array.isArray(formValue) && Array.isArray(jsonValue)) return [...new Set([...formValue, ...jsonValue])];
  if (isObject(formValue) && isObject(jsonValue)) {
    const mergedEntries = Object.entries(jsonValue).map(([key, value]) => [
      key,
      Object.hasOwn(formValue, key) ? mergeValues(formValue[key], value, [...path, key]) : value,
    ]);
    return { ...formValue, ...Object.fromEntries(mergedEntries) };
  }
  if (formValue === jsonValue) return formValue;
  if (!path.length) throw new SyntaxError("the top-level value must be an object");
  const [formText, jsonText] = [formValue, jsonValue].map((value) => JSON.stringify(value));
  throw new Error(`The JSON sets \`${path.join(".")}\` to ${jsonText}, but the form sets it to ${formText}. Change one of them.`);
}

// Return a valid dataset name: `fileName` without its extensions, as in the Python client, and then `suffix`.
export function deriveDatasetName(fileName, suffix = "") {
  const characters = [...fileName.replace(FILE_EXTENSIONS, "").replace(/[\p{C}\p{Z}]/gu, " ")];
  const name = characters.slice(0, MAX_NAME_LENGTH - suffix.length).join("").replace(/ +/g, " ").trim();
  return (/[^.]/.test(name) ? name.replace(/^ds_/, "ds-") : "table") + suffix; // the prefix is reserved for ids
}

// Return the request that the controls of `form` describe. Throw if its JSON is invalid or contradicts them.
export function buildRequest(form) {
  let { call } = form.dataset;
  let body = form.dataset.body && JSON.parse(form.dataset.body);
  const query = new URLSearchParams();
  const mergedTexts = [];
  for (const { type, value, checked, dataset } of form.querySelectorAll("[data-path], [data-merge], [data-query]")) {
    if ((type === "radio" || type === "checkbox") && !checked) continue;
    call = dataset.call ?? call;
    const path = dataset.path && JSON.parse(dataset.path);
    if ("merge" in dataset) mergedTexts.push(value.trim() || "{}");
    else if (dataset.query) {
      if (value || type === "checkbox" || type === "hidden") query.append(dataset.query, value);
    } else if (type === "checkbox") (body[path[0]] ??= []).push(value);
    else if (value !== "") setAtPath(body, path, type === "number" || "number" in dataset ? Number(value) : value);
    else if (path.length > 1) setAtPath(body, path, null);
  }
  for (const text of mergedTexts) body = mergeValues(body, JSON.parse(text));
  const fileInput = form.querySelector("[type=file]");
  const file = fileInput && (fileInput.files[0] ?? new File([], "table.csv"));
  if (file && "nameSuffix" in fileInput.dataset) query.set("name", deriveDatasetName(file.name, fileInput.dataset.nameSuffix));
  const [method, path] = call.split(" ");
  const key = form.querySelector("[type=password]")?.value.trim();
  return { method, url: apiUrl + path + (query.size ? `?${query}` : ""), json: JSON.stringify(body), file, key };
}

// Format a request from `buildRequest` as a shell command. A GET is a download.
export function formatCurlCommand({ method, url, json, file }) {
  const quoteArgument = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const methodOption = method === "GET" ? "-fOJ " : method === "POST" && (json || file) ? "" : `-X ${method} `;
  return [
    `curl ${methodOption}${quoteArgument(url)}`,
    authenticated && '--oauth2-bearer "$FITWELL_KEY"', // unlike -H, curl removes its value from the process list
    json && "-H 'Content-Type: application/json'",
    json && `-d ${quoteArgument(json)}`,
    file && `--data-binary ${quoteArgument(`@${file.name}`)}`,
  ].filter(Boolean).join(" \\\n  ");
}
