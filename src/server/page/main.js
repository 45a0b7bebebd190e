// Starts the page's parts, and switches between its views in a narrow window.

import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { poll, startStatus } from "./status.js";

function showView(view) {
  document.body.dataset.view = view;
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.dataset.view === view);
  // The map is not fetched while it is out of view.
  if (view === "panel") poll();
}

for (const button of byId("views").children) button.onclick = () => showView(button.dataset.view);
byId("chat").addEventListener("chosen", () => showView("chat"));

startChat();
startStatus();
