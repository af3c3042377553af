// Stays connected to a Vite server as a browser would, and prints each module that it is told to load again.
const socket = new (require("ws"))("ws://127.0.0.1:8000", "vite-hmr");

socket.on("message", async (text) => {
  const { type, updates = [] } = JSON.parse(text);
  for (const { path } of type == "connected" ? [{ path: "/main.js" }] : updates) {
    const code = await (await fetch(`http://127.0.0.1:8000${path}?t=${Date.now()}`)).text();
    console.log(code.match(/edition-[\w-]+/)[0]);
  }
});
