// Uses `coppice view` in headless Chromium: node viewer.mjs SCENE [ARGUMENT...]. With $SCREENSHOTS it keeps pictures there.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { chromium } = createRequire(`${process.env.NODE_PATH}/`)("playwright-core");

const coppice = (...words) => execFileSync("coppice", words, { encoding: "utf8", stdio: ["ignore", "pipe", "pipe"] });
const refused = (...words) => assert.throws(() => coppice(...words), { status: 126 });
const last = (rev) => JSON.parse(coppice("log", rev, "-n", "1", "--json"));

const viewer = spawn("coppice", ["view", "--json"], { stdio: ["ignore", "pipe", "inherit"] });
process.on("exit", () => viewer.kill());
const { url } = JSON.parse(await once(createInterface(viewer.stdout), "line"));
const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const page = await browser.newPage({ viewport: { width: 1280, height: 720 } });
const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
page.on("console", (message) => message.text().startsWith("Failed to load resource") || faults.push(message.text()));
page.on("request", (request) => request.url().startsWith(url) || faults.push(`it asked for ${request.url()}`));
page.on("dialog", (dialog) => faults.push(`it opened ${dialog.message()}`));

async function sees(selector, ...texts) {
  const all = texts.reduce((found, hasText) => found.filter({ hasText }), page.locator(selector));
  await all.first().waitFor().catch(async (error) => {
    const there = await page.locator(selector).allInnerTexts();
    throw new Error(`${selector} lacks one of ${texts.join(" | ")}; it has:\n${there.join("\n")}\n${faults.join("\n")}`, { cause: error });
  });
}
const press = async (...keys) => {
  for (const key of keys) await page.keyboard.press(key);
};
const chosen = (...texts) => sees("#graph [aria-selected=true]", ...texts);
const detailed = (...texts) => sees("#step[aria-busy=false]", ...texts);
const picture = (name) => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });

async function find(text, once = text) {
  await sees("#graph [role=option]", once);
  await press("/");
  await page.keyboard.type(text);
  await press("Enter");
}

/** Fills the form that a key opens, field by field, and sends it. */
async function submit(key, ...texts) {
  await press(key);
  for (const [index, text] of texts.entries()) {
    if (index > 0) await press("Tab");
    await page.keyboard.type(text);
  }
  await press("Enter");
}

const scenes = {
  async steps(uncapturable) {
    await sees("#empty", "No branches yet");
    coppice("new", "main", "--gate", "! grep -q forbidden || { echo not that; false; }", "--review", `! grep -q '"deleted","'`);
    coppice("exec", "main", "printf 'one\\ntwo\\n' >notes; sleep 600 & echo out; echo err >&2");
    await chosen("main@1");
    await detailed("Command", "out", "err", "Status 0", "notes", "+two", "sleep");
    refused("exec", "main", "echo forbidden");
    await chosen("main@2", "refused");
    await detailed("Refused by gate", "not that");
    refused("exec", "main", "rm notes");
    await detailed("main@3", "Undone by review", "rm notes");
    coppice("exec", "main", `${uncapturable} sed -i s/two/four/ notes`);
    await chosen("main@4", "incomplete");
    await detailed("Not captured", "python3", "-two", "+four");

    await submit("f", "bare");
    await sees("#fork-dialog [role=alert]", "cannot fork", "--files-only");
    await press("Tab", "Space", "Enter");
    await sees("#toast", "Forked bare at step 4");
    await press("Home", "j");
    await chosen("main@1");
    await submit("f", "try");
    await sees("#branches [aria-selected=true]", "try");
    coppice("exec", "try", "kill -0 %1 && echo three >>notes");
    await chosen("try@2");
    await press("ArrowLeft", "ArrowRight");
    await chosen("main@2");

    await find("try@2");
    await submit("c");
    await sees("#parting", "They part at main@1");
    await sees("#left", "main@2", "not that");
    await sees("#right", "try@2", "+three");
    await sees("#left-total", "3 steps", "2 refused");
    await picture("comparison");
    await press("Home");
    await sees("#left", "From main@4 to try@2", "-four", "+three");
    await press("Escape", "Escape");

    const tip = last("main").id;
    coppice("discard", "bare");
    await find("main@1");
    await submit("r", "main");
    await sees("#toast", "main is now at step 1");
    await sees("#graph .abandoned", "main@4");
    assert.equal(last("main").step, 1);
    await find(tip.slice(0, 8), "main@4");
    await press("r", "Tab", "Space", "Enter");
    await sees("#toast", "main is now at step 4");
    assert.equal(last("main").id, tip);

    await page.locator("#graph [role=option]", { hasText: "try@2" }).click();
    await page.waitForURL(`${url}#${last("try").id}`);
    await page.reload();
    await chosen("try@2");
    const lightness = async (colorScheme) => {
      await page.emulateMedia({ colorScheme });
      await picture(colorScheme);
      const colours = await page.evaluate(() => ["backgroundColor", "color"].map((name) => getComputedStyle(document.body)[name]));
      return colours.map((colour) => Number(colour.match(/\d+/)[0]) > 128);
    };
    assert.deepEqual([await lightness("light"), await lightness("dark")], [[true, false], [false, true]]);

    coppice("daemon", "stop");
    await sees("#connection", "The daemon has stopped");
    await page.waitForResponse(/graph/);
    assert.throws(() => coppice("daemon", "status"), { status: 1 });
    coppice("merge", "try", "main", "--on-conflict", "take");
    await sees("#graph [role=option]", "main@5", "Merged");
    assert.equal(await page.locator("#graph path.merge").count(), 1);
    coppice("discard", "main", "try");
    await sees("#empty", "No branches yet");
    await press("d");
    await sees("#graph .abandoned", "try@2");
    viewer.kill();
    await sees("#connection", "coppice view has ended");
  },

  async runs(upstream, markup) {
    coppice("run", "fix", "--upstream", upstream, "--", "python3", "-B", "agent.py");
    await find("fix@1", "fix@2");
    await chosen("fix@1");
    await detailed("User", "work", "Request 1 to m");
    await press("j");
    await detailed("thinking", "Call of bash", "Tool result", markup, "\\u{1b}", "\\u{202e}", "100 tokens in (60.0% cached), 7 out", "python3");
    assert.equal(await page.locator("main :is(img, script, iframe, b[id])").count(), 0);
    await picture("run");

    await submit("f", "retry", "Think again");
    await sees("#toast", "Forked retry at step 2");
    coppice("wait", "retry");
    await find("retry@3");
    await detailed("Said", "Think again");
    coppice("fork", "fix@2", "waiting", "--paused");
    await sees("#branches [role=option]", "waiting", "paused");
    await press("s");
    assert.equal(await page.inputValue("#say-dialog select"), "");
    await press("Escape");
    await page.click("#branches [role=option] >> text=waiting");
    await submit("s", markup);
    await sees("#toast", "waiting reads that");
    coppice("resume", "waiting");
    coppice("wait", "waiting");

    assert.throws(() => coppice("run", "down", "--upstream", "http://127.0.0.1:1", "--", "python3", "-B", "agent.py"), { status: 1 });
    assert.throws(() => coppice("wait", "down"), /exited with status 1/);
    await find("down@2");
    await sees("#step .failure", "Connection refused");
    await sees("#graph [aria-selected=true] .badge", "status 1");
    coppice("exec", "down", "seq 100000");
    await find("down@3");
    await detailed("100,000 lines");

    coppice("explore", "fix@2", "--name", "try", "-n", "2", "--score", "echo 0.75");
    await sees("#graph [role=option]", "reward 0.75");
    await page.selectOption("#order", "reward");
    await sees("#branches-0", "try", "0.75");
    await page.locator("#graph").focus();
    await find("fix@1");
    coppice("feedback", "fix@1", markup);
    await detailed("Feedback", markup);

    coppice("agent", "--name", "chat", "--model", "m", "--upstream", upstream, "-p", "Count");
    await find(">>> total");
    await detailed("Call of ipython", "total = 41");
    await submit("f", "twin", "Go on");
    await sees("#toast", "Forked the session twin");
    assert.equal(coppice("agent", "--name", "twin", "-p").trim(), "42");
    await find("chat@1");
    await submit("r", "chat");
    await sees("#toast", "chat is now at");
    assert.doesNotMatch(coppice("sessions", "export", "chat"), /total = 41/);
  },

  async crowd() {
    coppice("new", "main");
    for (let step = 1; step <= 120; step++) coppice("exec", "main", `: ${step}`);
    coppice("fork", "main@60", "try", "-n", "500", "--paused");
    await sees("#counts", "121 steps, 501 branches");
    await press("End");
    await chosen("main@120");
    assert.ok((await page.locator("[role=option]").count()) < 100);
    await find("try-500", "main@120");
    await chosen("main@60", "+498");
    await press("z");
    const rows = (await page.locator("#graph [role=option]").allInnerTexts()).map((text) => text.split("\n").slice(0, 2).join(" "));
    assert.deepEqual(rows.slice(1), ["main@60 after 59 steps", "main@120 after 59 steps"]);
  },
};

await page.goto(url);
await sees("#counts", "step");
await scenes[process.argv[2]](...process.argv.slice(3));
assert.deepEqual(faults, []);
await browser.close();
process.exit();
