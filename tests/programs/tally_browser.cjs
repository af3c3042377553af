// Like tally.py, but the token and the count live in a page of Chromium's. The work opens, draws and closes another.
const { execFileSync } = require("child_process");
const { chromium } = require("playwright-core");

const PAGE = `<button onclick="this.textContent = token + ':' + ++count">ask</button>
  <script>const token = Math.random().toString(36).slice(2); let count = 0</script>`;

(async () => {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  const args = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  const context = await (await chromium.launch({ executablePath, args })).newContext();
  context.setDefaultTimeout(0);
  const page = await context.newPage();
  await page.setContent(PAGE);
  const answers = {
    "/": () => page.click("button").then(() => page.textContent("button")),
    "/page": async () => PAGE,
    "/work": async () => {
      const other = await context.newPage();
      await other.goto("http://127.0.0.1:8000/page");
      const { length } = await other.screenshot();
      await other.close();
      return String(length);
    },
  };
  require("http")
    .createServer(async (request, response) => response.end(await answers[request.url]?.()))
    .listen(8000, "127.0.0.1");
})();
