// Hides the profile's summary and the training form while the selected target is not the one that they describe.

const targetSelect = document.querySelector("select[name=target]");

targetSelect.addEventListener("change", () => {
  for (const element of document.querySelectorAll("[data-target]")) element.hidden = element.dataset.target !== targetSelect.value;
});
